//! Sends one server's jobs, keeps their deadlines, and reconnects.
//!
//! A caller hands the `server` a `job`. Jobs are packed into a `batch`, as the `script` expects, and batches into a `call`.
//!
//! Redis runs scripts on one core, so its time for each decision is the ceiling of the whole fleet. One script call therefore
//! decides many requests, and equal requests travel as one with a count. More connections would not make it faster.
//!
//! All the policy is in `state`, a state machine that is given events and the time and does no I/O. It
//! asks `silence` whether Redis or this process is the slow one, and `pacing` when a batch is worth
//! sending. The `task` around it only carries out its actions.

mod batch;
mod breaker;
mod call;
mod job;
mod pacing;
pub(super) mod probe;
mod queue;
mod script;
mod server;
mod shared;
mod side;
mod silence;
mod state;
mod task;
#[cfg(test)]
mod tests;

pub use self::breaker::{ServerHealth, ServerState};
pub(crate) use self::job::Caller;
#[cfg(feature = "cluster")]
pub(super) use self::job::Sharing;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
pub(super) use self::{breaker::Breaker, silence::Silence};
pub(super) use self::{job::Job, server::Server};
