//! Decides one request's charges, all or none.
//!
//! In a `decision`, each charge is pending until a `step` has it decided: by a lease, by a recent denial, in memory, in
//! Redis, or by the failure `policy`. Most requests have one plain charge, and `begin` decides those on a fast path.

mod begin;
mod decision;
mod policy;
mod redis_step;
mod step;

pub(crate) use self::{
    begin::{Begun, begin, begin_one},
    decision::{Decision, report},
    step::Purpose,
};
