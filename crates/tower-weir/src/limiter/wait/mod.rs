//! Waiting for room, where a decision would deny.

mod ready;
mod turn;

pub(crate) use self::turn::MaxWait;
