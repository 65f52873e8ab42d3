//! What becomes of a charge that Redis did not decide, or whose lookup failed.

use std::sync::Arc;

use super::step::{Pending, Purpose, State, Turn};
use crate::{
    algorithm::{Counter, Portion, Reading},
    limiter::{
        account::Account,
        engine::Engine,
        outcome::DecidedBy,
        remote::{LocalState, Recorded},
        slots::{Holdings, Slot},
    },
    model::{Charge, FailurePolicy, StoreError, StoreErrorKind},
    store::Operation,
};

pub(super) fn apply(engine: &Engine, pending: &mut Pending, error: StoreError, purpose: Purpose) {
    let quota = pending.charge.quota();
    let cost = pending.charge.cost;
    pending.state = match engine.policy_of(&pending.charge.limit) {
        FailurePolicy::Closed => State::FailedClosed,
        _ if quota.is_unlimited() => State::FailedOpen,
        // Overload does not fail open, or a flood could turn the limit off. A cost that can never fit is denied
        // without a store.
        FailurePolicy::Open if error.kind() != StoreErrorKind::Overloaded && quota.could_fit(cost) => {
            if pending.takes_slots() && reports_slots(engine, &pending.charge) {
                pending.slot = Slot::give(&engine.slots, &pending.charge, |_| true);
            }
            State::FailedOpen
        }
        _ => locally(engine, pending, purpose),
    };
    pending.error = Some(error);
}

/// The local policy.
fn locally(
    engine: &Engine,
    Pending { charge, is_in_doubt, slot, .. }: &mut Pending,
    purpose: Purpose,
) -> State {
    let quota = charge.quota();
    let cost = charge.cost;
    let remote = engine.remote_for(charge);
    let is_outbound = purpose == Purpose::TryOutbound;
    let callers = remote.filter(|_| is_outbound).map_or(1, |remote| remote.callers.count(&charge.limit));
    let instances = engine.instances.max(callers);
    let local_quota = quota.local_part(instances);
    if quota.could_fit(cost) && !local_quota.could_fit(cost) && (!is_outbound || quota.is_concurrent()) {
        // The cost is too large only for this instance's part of the quota, so the client should try again later.
        return State::FailedClosed;
    }

    if let Some(remote) = remote {
        let local_state = &remote.local_state;
        // After a failed lookup the quota is only a guess. The key's real usage must not be compared with it. Its
        // usage is not sent to Redis either, where it could start a new window in the middle of the real one.
        if quota.is_long_window() && !charge.lookup.has_failed() {
            // An outbound limit belongs to another service and must not be passed, so each instance's part is rounded
            // down.
            let part = |left: u64| if is_outbound { left / instances } else { left.div_ceil(instances) };
            return match local_state.charge_long_window(charge, part, *is_in_doubt) {
                (Some(Recorded::InBacklog), reading) => State::Paid(reading, Account::InBacklog),
                (Some(Recorded::Unsent), reading) => State::Paid(reading, Account::Unsent),
                (None, reading) => State::Read(reading, DecidedBy::Local),
            };
        }
        if let Some(reading) = local_state.refusal(charge) {
            return State::Read(reading, DecidedBy::Local);
        }
        if cost > 0 && quota.is_concurrent() && reports_slots(engine, charge) {
            charge.replace_limit(charge.limit.with_quota(local_quota));
            return slots_locally(engine, local_state, charge, slot);
        }
        local_state.counts_in_memory(charge);
    }
    if is_outbound && instances > 1 && quota.could_fit(cost) && !quota.is_concurrent() {
        let paced = charge.limit.with_quota(quota.paced(instances, cost));
        let (admitted, reading) =
            engine.memory.run_one(Operation::Charge, &charge.clone_in_force().under(paced.clone()));
        let reading = Reading { taken: 0, ..reading };
        return if admitted {
            State::Paid(reading, Account::Paced(paced))
        } else {
            State::Read(reading, DecidedBy::Local)
        };
    }
    charge.replace_limit(charge.limit.with_quota(local_quota));
    State::Waiting(Turn::Memory)
}

/// Whether slots that a policy grants are reported to Redis. They are not after a failed lookup, as the counter is
/// then only a guess.
fn reports_slots(engine: &Engine, charge: &Charge) -> bool {
    engine.remote_for(charge).is_some() && !charge.lookup.has_failed()
}

/// Counts the slots that this instance holds, whoever has granted them.
fn slots_locally(
    engine: &Engine,
    local_state: &LocalState,
    charge: &Charge,
    slot: &mut Option<Box<Slot>>,
) -> State {
    let bounds = &charge.limit.bounds();
    let mut counter = Counter::new(&charge.quota());
    let held_for = |holdings: &Arc<Holdings>| Portion {
        used: holdings.held_for(charge) as f64,
        fades_in: 0.0,
        weight: charge.weight(),
    };
    let portion = charge.tenant.as_ref().and(engine.slots.holdings.as_ref()).map(held_for);
    let mut is_over_share = false;
    *slot = Slot::give(&engine.slots, charge, |held| {
        let free = counter.admit(0, bounds, held).remaining;
        is_over_share = portion.is_some_and(|portion| !portion.allows(&bounds.quota, free, charge.cost));
        counter.fits(0, bounds, charge.cost) && !is_over_share
    });
    let as_seen = |pool: Reading, more: u64| {
        portion.map_or(pool, |portion| {
            Portion { used: portion.used + more as f64, ..portion }.reading(
                pool,
                &bounds.quota,
                is_over_share,
            )
        })
    };
    if slot.is_some() {
        return State::Paid(as_seen(counter.admit(0, bounds, charge.cost), charge.cost), Account::Memory);
    }
    if counter.start_block(0, bounds, charge.cost) {
        local_state.start_block(charge, bounds.block_ms);
    }
    State::Read(as_seen(counter.peek(0, bounds, charge.cost), 0), DecidedBy::Local)
}

/// Queues a block that the local policy has started in memory, so that it reaches Redis after the outage.
pub(super) fn after_memory(engine: &Engine, Pending { charge, state, error, .. }: &Pending) {
    // A block under a guessed quota stays here, or a failed lookup would lock a paying customer out everywhere.
    if let State::Read(reading, _) = state
        && reading.blocked > 0
        && error.is_some()
        && !charge.lookup.has_failed()
        && let Some(remote) = engine.remote_for(charge)
    {
        remote.local_state.start_block(charge, reading.blocked);
    }
}
