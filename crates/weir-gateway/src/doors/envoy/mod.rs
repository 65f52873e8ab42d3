//! Envoy's rate limit service, with the files of envoyproxy/ratelimit.
//!
//! The `settings` name `yaml` files, each of which `file` reads into a `tree` of limits. The `service` takes
//! `messages` over gRPC or as `json`, and has `decide` count each descriptor.

mod decide;
mod domains;
mod fields;
mod file;
mod json;
mod messages;
mod metadata;
mod service;
mod settings;
mod tree;
mod unit;
mod yaml;

pub(crate) use self::{
    service::Envoy,
    settings::{Settings, check_keys, files},
};
