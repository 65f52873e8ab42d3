//! Starts to decide a request's charges.
//!
//! Most requests have one plain charge. It needs no order of steps and has nothing to give back, so it takes a fast path that
//! skips the bookkeeping of a [`Decision`]. The property tests check that both paths give equal results.

use std::{iter::once, sync::Arc};

use futures_util::future::BoxFuture;

use super::decision::{Decision, Purpose, report};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::Engine,
        outcome::{Allowed, Denied, Receipt, Related, Usage},
    },
    model::{Charge, Charges, Scope},
    observe::Outcome,
    store::{Operation, redis::Caller},
};

/// Starts to enforce charges that each have a counter of their own.
#[inline(always)]
pub(crate) fn begin(engine: &Arc<Engine>, charges: Charges, related: Related) -> Begun {
    match charges.into_inner() {
        Ok([only]) => begin_one(engine, only, related),
        Err(several) => begin_any(engine, several, related),
    }
}

#[inline(always)]
pub(crate) fn begin_one(engine: &Arc<Engine>, charge: Charge, related: Related) -> Begun {
    if is_plain(&charge) && engine.named_block(&charge) == 0 {
        begin_plain(engine, charge, related)
    } else {
        begin_any(engine, [charge].into(), related)
    }
}

fn begin_any(engine: &Arc<Engine>, charges: Charges, related: Related) -> Begun {
    let decision = Decision::begin(engine.clone(), charges, Purpose::Enforce);
    if decision.needs_redis() {
        let finished = decision.finish();
        return Begun::Waiting(Box::pin(async move { Ok(Allowed::new(finished.await?, related)) }));
    }
    Begun::Decided(decision.conclude().map(|receipt| Allowed::new(receipt, related)))
}

/// A decision that has gone as far as it can without waiting, so that one in memory needs no future.
pub(crate) enum Begun {
    Decided(Result<Allowed, Denied>),
    Waiting(BoxFuture<'static, Result<Allowed, Denied>>),
}

impl Begun {
    pub(crate) async fn finish(self) -> Result<Allowed, Denied> {
        match self {
            Self::Decided(result) => result,
            Self::Waiting(result) => result.await,
        }
    }
}

/// Whether one operation of one store decides the charge.
fn is_plain(charge: &Charge) -> bool {
    let quota = charge.quota();
    charge.lookup.error().is_none()
        && !quota.is_unlimited()
        && !quota.is_concurrent()
        && charge.limit.scope() != Scope::Leased
}

#[inline(always)]
fn begin_plain(engine: &Arc<Engine>, charge: Charge, related: Related) -> Begun {
    let Some(remote) = engine.remote_for(&charge) else {
        return Begun::Decided(match engine.memory.run_one(Operation::Charge, &charge) {
            (true, reading) => Ok(admit(engine.clone(), charge, reading, Account::Memory, related)),
            (false, reading) => Err(deny(charge, reading, &Account::Memory)),
        });
    };
    if let Some(reading) = remote.recent.recall_one(&charge) {
        return Begun::Decided(Err(deny(charge, reading, &Account::Redis)));
    }

    let outbox = charge.quota().is_billing_period().then(|| engine.outbox.clone());
    let engine = engine.clone();
    let remote = remote.clone();
    let decided = async move {
        match remote.charge(once(&charge), remote.store.deadline(), Caller::Request).await {
            Ok(answer) if answer.admitted => {
                Ok(admit(engine, charge, answer.first(), Account::Redis, related))
            }
            Ok(answer) => Err(deny(charge, answer.first(), &Account::Redis)),
            // The failure policy is rarely needed, so the general code applies it.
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
