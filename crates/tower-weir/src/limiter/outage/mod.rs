//! What lets a key keep its standing while Redis is away, and afterwards.
//!
//! The `standing` listens to every answer from Redis. It keeps what was `heard` and the `blocks`, which the local policy
//! starts from, and the `backlog` of usage that Redis has not had. `recovery` brings the last two to Redis, and
//! has `loss` notice a Redis that has lost its data. `callers` counts the instances that share a limit on calls that go
//! out, and `plans` stands in for a lookup that fails.

mod backlog;
mod blocks;
mod callers;
mod heard;
mod interner;
mod late;
mod loss;
mod plans;
mod recovery;
mod standing;

pub(crate) use self::{plans::Plans, recovery::Recovery, standing::Standing};
