//! Keeps each key's usage and block in force while Redis is unavailable, and brings Redis up to date afterwards.
//!
//! `local_state` is told of every answer from Redis. It holds each key's `last_known` state and the `blocks`, which
//! the local policy starts from. It also holds the `backlog` of usage that Redis has not received. `recovery` sends
//! pending blocks and, through `catch_up`, the backlog. It uses `loss` to notice a Redis that has lost its data.
//! `callers` counts the instances that make outbound calls under one limit, and `plans` remembers each key's quota
//! for when a lookup fails.

mod backlog;
mod blocks;
mod callers;
mod catch_up;
mod interner;
mod last_known;
mod local_state;
mod loss;
mod plans;
mod recovery;

pub(crate) use self::{local_state::LocalState, plans::Plans, recovery::Recovery};
