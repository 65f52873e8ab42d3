//! A deterministic simulation of a fleet of real limiters on one real Redis.
//!
//! A seed picks a `setup` and a `schedule`. A `run` carries that out on a `fleet` of `application`s, whose connections lead
//! through the `network` to the `server`. Time, randomness and the order of events all follow from the seed. The `checker`
//! judges every event against a plain `model`.

mod application;
mod checker;
pub mod coverage;
mod fleet;
mod limits;
pub mod model;
pub mod network;
mod resp;
mod run;
pub mod schedule;
mod seeds;
mod server;
pub mod setup;
mod telemetry;
mod wire;

pub use self::{
    checker::{Rule, Violation},
    run::Report,
    seeds::{Case, Summary, run_seeds},
    server::Process as Redis,
};
