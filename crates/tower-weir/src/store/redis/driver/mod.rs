//! Sends one server's jobs, keeps their deadlines, and reconnects.
//!
//! All the policy is in `state`, a state machine that is given events and the time and does no I/O. It
//! asks `silence` whether Redis or this process is the slow one, and `pacing` when a batch is worth
//! sending. The `task` around it only carries out its actions.

mod call;
mod pacing;
mod queue;
mod shared;
mod silence;
mod state;
mod task;
#[cfg(test)]
mod tests;

#[cfg(any(feature = "cluster", feature = "sentinel"))]
pub(super) use self::silence::Silence;
pub(super) use self::{shared::Shared, task::run};
