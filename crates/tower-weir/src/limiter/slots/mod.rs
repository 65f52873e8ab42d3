//! Requests in flight.
//!
//! A `slot` belongs to one request. The `book` records every slot that this instance holds, and says what Redis must be told
//! and when, without doing any I/O. `holdings` sends those messages. The `heartbeat` finds the times in which no instance
//! could renew its slots.

mod book;
mod heartbeat;
mod holdings;
mod slot;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    book::Reply,
    heartbeat::BEAT_INTERVAL,
    holdings::Holdings,
    slot::{Slot, Slots},
};
