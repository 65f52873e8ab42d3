//! Tells the application when a key has reached a threshold.
//!
//! The `announcer` takes what the threshold watch has picked out, and makes an `event` of it. It gets a `claim` on the event
//! in Redis, so that only one instance calls the application's `hook`.

mod announcer;
mod claim;
mod event;
mod hook;

pub(super) use self::{announcer::Announcer, hook::Hook};
pub use self::{event::Threshold, hook::HookResult};
