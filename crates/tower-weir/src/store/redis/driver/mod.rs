//! Sends one server's jobs, keeps their deadlines, and reconnects.
//!
//! A caller hands the `server` a `job`. Jobs are packed into a `batch`, as the `script` expects, and batches into a `call`.
//! A batch that changes a billing period has a `receipt`, and joins the `lost_calls` if no reply comes.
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
mod loss_check;
mod lost_calls;
mod pacing;
pub(super) mod probe;
mod queue;
mod receipt;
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
#[cfg(feature = "cluster")]
pub(super) use self::job::Sharing;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
pub(super) use self::{breaker::Breaker, silence::Silence};
pub(crate) use self::{job::Caller, loss_check::LossCheck};
pub(super) use self::{
    job::Job,
    lost_calls::{Finding, LostCalls, Question},
    receipt::{Lanes, RECEIPT_LIFETIME},
    server::Server,
};
