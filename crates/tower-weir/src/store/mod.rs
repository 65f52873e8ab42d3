//! Where counters live. Both stores take the same operations and give the same answers.

mod block_records;
pub(crate) mod memory;
mod operation;
pub(crate) mod redis;
pub(crate) mod table;
mod tenants;

pub(crate) use self::operation::{
    Answer, AnswerTime, Detail, Listener, Loss, Operation, Part, Parts, Restoration, SlotStatements,
};
