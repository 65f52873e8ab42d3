//! Requests in flight. A `slot` is one request's, and `shares` is all that this instance holds in Redis.

mod shares;
mod slot;

pub(crate) use self::{
    shares::Shares,
    slot::{Slot, Slots},
};
