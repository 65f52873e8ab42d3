//! What becomes of a charge that could not be checked.

use super::pending::{Pending, State, Turn};
use crate::{
    limiter::engine::Engine,
    model::{FailurePolicy, StoreError, StoreErrorKind},
};

pub(super) fn apply(engine: &Engine, pending: &mut Pending, error: StoreError) {
    let charge = &mut pending.charge;
    let (quota, share) = (charge.quota(), charge.quota().share(engine.instances));
    let could_fit = quota.could_fit(charge.cost);
    pending.state = match engine.policy_of(&charge.limit) {
        FailurePolicy::Closed => State::FailedClosed,
        _ if quota.is_unlimited() => State::FailedOpen,
        // Load alone must not open the gate, and what can never fit needs no store to deny.
        FailurePolicy::Open if error.kind() != StoreErrorKind::Overloaded && could_fit => State::FailedOpen,
        // It is too large only for this instance's share, so the client should try again later.
        _ if could_fit && !share.could_fit(charge.cost) => State::FailedClosed,
        _ => {
            charge.limit = charge.limit.with_quota(share);
            State::Waiting(Turn::Memory)
        }
    };
    pending.error = Some(error);
}
