//! A shortcut for a request that has one plain charge, as most do.
//!
//! Such a charge needs no order of steps and has nothing to give back, so this skips the bookkeeping of a
//! [`Decision`]. The property tests hold the two to equal results.

use std::{iter::once, sync::Arc};

use super::{
    begun::Begun,
    decision::Decision,
    report::{Purpose, report},
};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::Engine,
        outcome::{Allowed, Denied, Receipt, Related, Usage},
    },
    model::{Charge, Scope},
    observe::Outcome,
    store::{Operation, redis::Caller},
};

/// Whether one operation of one store decides the charge.
pub(super) fn is_plain(charge: &Charge) -> bool {
    let quota = charge.quota();
    charge.lookup.error().is_none()
        && !quota.is_unlimited()
        && !quota.is_concurrent()
        && charge.limit.scope() != Scope::Leased
}

#[inline(always)]
pub(super) fn begin(engine: &Arc<Engine>, charge: Charge, related: Related) -> Begun {
    let Some(remote) = engine.remote_for(&charge) else {
        return Begun::Decided(match engine.memory.run_one(Operation::Charge, &charge) {
            (true, reading) => Ok(admit(engine.clone(), charge, reading, Account::Memory, related)),
            (false, reading) => Err(deny(charge, reading, &Account::Memory)),
        });
    };
    if let Some(reading) = remote.recent.recall_one(&charge) {
        return Begun::Decided(Err(deny(charge, reading, &Account::Redis)));
    }

    let outbox = charge.quota().follows_a_bill().then(|| engine.outbox.clone());
    let (engine, remote) = (engine.clone(), remote.clone());
    let decided = async move {
        match remote.charge(once(&charge), remote.store.deadline(), Caller::Request).await {
            Ok(answer) if answer.admitted => {
                Ok(admit(engine, charge, answer.first(), Account::Redis, related))
            }
            Ok(answer) => Err(deny(charge, answer.first(), &Account::Redis)),
            // The failure policy is no hot path, so it is left to the general code.
            Err(failure) => Ok(Allowed::new(Decision::after(failure, engine, charge).conclude()?, related)),
        }
    };
    Begun::Waiting(match outbox {
        Some(outbox) => Box::pin(outbox.finish_if_dropped(decided, refund_unserved)),
        None => Box::pin(decided),
    })
}

/// A request whose caller has gone before its answer was never served, so it must not be on an invoice.
fn refund_unserved(decided: Result<Allowed, Denied>) {
    if let Ok(allowed) = decided {
        allowed.receipt().refund_billing_periods();
    }
}

#[inline(always)]
fn admit(
    engine: Arc<Engine>,
    charge: Charge,
    reading: Reading,
    account: Account,
    related: Related,
) -> Allowed {
    report(&charge, &reading, Outcome::Allowed, Purpose::Enforce);
    if related.shadows.is_empty() && related.outer.is_none() {
        return Allowed::plain(Receipt::of_one(engine, charge, reading, account), related);
    }
    Allowed::new(Receipt::of_one(engine, charge, reading, account), related)
}

#[inline(always)]
fn deny(charge: Charge, reading: Reading, account: &Account) -> Denied {
    report(&charge, &reading, Outcome::Denied, Purpose::Enforce);
    Denied::over_quota([Usage::new(charge, reading, account)].into())
}
