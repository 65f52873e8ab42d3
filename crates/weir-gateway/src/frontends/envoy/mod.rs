//! Envoy's rate limit service, with the files of envoyproxy/ratelimit.
//!
//! The `settings` name `yaml` files, or a `manifest` of them, and `file` reads each into a `tree` of limits. The `service` takes
//! `messages` over gRPC or as `json`, and has `decide` count each descriptor.

mod decide;
mod domains;
mod environment;
mod fields;
mod file;
mod json;
mod key;
mod manifest;
mod messages;
mod metadata;
mod moving;
mod service;
mod settings;
mod takeover;
mod tree;
mod unit;
mod yaml;

pub(crate) use self::{
    service::Envoy,
    settings::{Settings, check_keys, files},
};
