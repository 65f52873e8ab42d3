//! Work that no request waits for. The `outbox` bounds it, and a `settlement` corrects a charge in Redis.

pub(crate) mod outbox;
pub(crate) mod settlement;

pub(crate) use self::{
    outbox::{Outbox, Priority, Ticket},
    settlement::Settling,
};
