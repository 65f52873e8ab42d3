//! Requests in flight.
//!
//! A `slot` is one request's. The `book` has all that this instance holds, and says what Redis must be told and when. The
//! `pulse` knows the times in which nobody could renew. Neither does I/O or reads a clock: `shares` and `watch` do that for them.
//! `refusals` tells a client that is over its limit from one whose last request has only just ended.

mod book;
mod pulse;
mod refusals;
mod shares;
mod slot;
#[cfg(test)]
mod tests;
mod watch;

pub(crate) use self::{
    book::Reply,
    shares::Shares,
    slot::{Slot, Slots},
};
