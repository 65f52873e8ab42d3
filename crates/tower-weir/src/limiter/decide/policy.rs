//! What becomes of a charge that Redis did not decide, or whose lookup failed.

use std::sync::Arc;

use super::step::{Fallback, Pending, Purpose, State, Turn};
use crate::{
    algorithm::{Counter, Portion, Reading},
    limiter::{
        account::{Account, CatchUp, LocalCount},
        engine::Engine,
        outcome::DecidedBy,
        remote::{Doubt, LocalState},
        slots::{Holdings, Slot},
    },
    model::{Charge, FailurePolicy, LookupState, StoreError, StoreErrorKind},
    store::Operation,
};

pub(super) fn apply(engine: &Engine, pending: &mut Pending, error: StoreError, purpose: Purpose) {
    let quota = pending.charge.quota();
    let cost = pending.charge.cost;
    // After a failed lookup, the caller's real quota can be larger than the one at hand.
    let is_guess = matches!(pending.charge.lookup, LookupState::KeyFailed(_) | LookupState::QuotaFailed(_));
    let could_fit = is_guess || quota.could_fit(cost);
    pending.state = match engine.policy_of(&pending.charge.limit) {
        FailurePolicy::Closed => State::FailedClosed,
        _ if quota.is_unlimited() => State::FailedOpen,
        // Overload does not fail open, or a flood could turn the limit off. A cost that can never fit is denied
        // without a store.
        FailurePolicy::Open if error.kind() != StoreErrorKind::Overloaded && could_fit => {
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
    Pending { charge, doubt, fallback, slot, .. }: &mut Pending,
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

    let Some(local_state) = remote.map(|remote| &*remote.local_state) else {
        charge.replace_limit(charge.limit.with_quota(local_quota));
        return State::Waiting(Turn::Memory);
    };
    // An outbound limit belongs to another service and must not be passed, so each instance's part is rounded down.
    let part = |left: u64| if is_outbound { left / instances } else { left.div_ceil(instances) };
    // After a failed lookup the quota is only a guess, so the key's real usage must not be compared with it.
    let is_guess = charge.lookup.has_failed();
    if quota.is_long_window() && !is_guess {
        return match local_state.charge_long_window(charge, part, doubt) {
            (Some(account), reading) => State::Paid(reading, account),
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

    let is_remembered = quota.is_remembered() && quota.could_fit(cost) && !is_guess;
    let room = is_remembered.then(|| local_state.last_known.rate_room(charge)).flatten();
    if let Some((left, lasts)) = room.filter(|(left, _)| part(*left) < cost) {
        return State::Read(refuse_as_redis_would(local_state, charge, left, lasts), DecidedBy::Local);
    }
    let catch_up = catch_up(engine, charge, doubt);
    if is_outbound && instances > 1 && quota.could_fit(cost) && !quota.is_concurrent() {
        return paced(engine, charge, instances, catch_up);
    }
    let shown = charge.limit.with_quota(local_quota);
    // A cost of 0 is denied only in debt, and a quota of 0 would deny it.
    let in_memory = room.map_or(local_quota, |(left, _)| local_quota.with_room_for(part(left).max(1)));
    charge.replace_limit(shown.with_quota(in_memory));
    *fallback = Some(Box::new(Fallback { shown, cut_for: room.map(|(_, lasts)| lasts), catch_up }));
    State::Waiting(Turn::Memory)
}

/// Says how a charge that is counted in memory reaches Redis afterwards, if it does.
fn catch_up(engine: &Engine, charge: &Charge, doubt: &Doubt) -> Option<CatchUp> {
    let quota = charge.quota();
    let awaits_plan = matches!(charge.lookup, LookupState::QuotaFailed(_)) && !quota.is_concurrent();
    // After any other failed lookup, it is not known whose usage this is.
    let is_sent =
        awaits_plan || quota.catches_up() && !charge.lookup.has_failed() && matches!(doubt, Doubt::None);
    is_sent.then(|| CatchUp { limit: charge.limit.clone(), admitted_at: engine.clock.wall_ms(), awaits_plan })
}

/// Refuses a charge that does not fit this instance's part of what Redis had `left`, which holds for so many ms more.
fn refuse_as_redis_would(local_state: &LocalState, charge: &Charge, left: u64, lasts: u64) -> Reading {
    let used = charge.quota().burst().saturating_sub(left);
    let reading = Reading { used, reset: lasts, retry: lasts, ..Reading::default() };
    match charge.limit.block_ms() {
        block_ms @ 1.. if left < charge.cost => {
            local_state.start_block(charge, block_ms);
            reading.blocked_for(block_ms)
        }
        _ => reading,
    }
}

/// Counts an outbound call under this instance's part of the rate.
fn paced(engine: &Engine, charge: &Charge, instances: u64, catch_up: Option<CatchUp>) -> State {
    let limit = charge.limit.with_quota(charge.quota().paced(instances, charge.cost));
    let (admitted, reading) = engine.memory.run_one(Operation::Charge, &charge.clone().under(limit.clone()));
    if !admitted {
        return State::Read(reading, DecidedBy::Local);
    }
    State::Paid(reading, open_account(engine, charge, LocalCount { limit, catch_up }))
}

fn open_account(engine: &Engine, charge: &Charge, count: LocalCount) -> Account {
    if let Some(catch_up) = &count.catch_up {
        engine.catch_up_later(charge, catch_up, charge.cost as i64);
    }
    Account::Local(Arc::new(count))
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

/// Finishes a charge that the local policy has had the memory store decide.
pub(super) fn after_memory(engine: &Engine, Pending { charge, state, fallback, .. }: &mut Pending) {
    let Some(Fallback { shown, cut_for, catch_up }) = fallback.take().map(|fallback| *fallback) else {
        return;
    };
    let limit = charge.limit.clone();
    charge.replace_limit(shown);
    if let (State::Paid(reading, _) | State::Read(reading, _), Some(cut_for)) = (&mut *state, cut_for) {
        let longest_wait = cut_for.max(reading.blocked);
        reading.reset = reading.reset.min(longest_wait);
        reading.retry = reading.retry.min(longest_wait);
    }
    match (state, &engine.remote) {
        (State::Paid(_, account), _) => {
            *account = open_account(engine, charge, LocalCount { limit, catch_up })
        }
        // A block under a guessed quota stays here, or a failed lookup would lock a paying customer out everywhere.
        (State::Read(reading, _), Some(remote)) if reading.blocked > 0 && !charge.lookup.has_failed() => {
            remote.local_state.start_block(charge, reading.blocked);
        }
        _ => {}
    }
}
