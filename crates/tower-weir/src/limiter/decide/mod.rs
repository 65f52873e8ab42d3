//! Decides one request's charges, all or none.
//!
//! In a `decision`, each charge is `pending` until a `step` has it decided: by a lease, by a recent denial, in memory, in
//! Redis, or by the failure `policy`. A request with one plain charge, as most are, takes the `lone` way instead.

mod begin;
mod begun;
mod decision;
mod lone;
mod pending;
mod policy;
mod redis_step;
mod report;
mod second_look;
mod step;

pub(crate) use self::{
    begin::{begin, begin_one},
    begun::Begun,
    decision::Decision,
    report::{Purpose, report},
};
