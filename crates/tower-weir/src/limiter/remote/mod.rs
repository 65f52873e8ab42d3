//! Redis as the limiter uses it, and what this instance knows without it.
//!
//! Every call goes through the `client`. `local_state` is told of every answer. It holds each counter's `last_known`
//! state and the `blocks`, which the local policy starts from. It also holds the `backlog` of adjustments, which the
//! `sender` brings to Redis. `loss` notices a Redis that has lost data, and `block_checks` then restores its blocks.
//! `callers` counts the instances that make outbound calls under one limit.

mod adjustment;
mod backlog;
mod block_checks;
mod blocks;
mod callers;
mod client;
mod last_known;
mod local_state;
mod loss;
mod sender;

pub(crate) use self::{
    client::Remote,
    last_known::Need,
    local_state::{LocalState, Recorded},
    sender::FirstTry,
};
