//! Starts to decide a request's charges.
//!
//! Most requests have one plain charge. It needs no order of steps and has nothing to give back, so it takes a fast path that
//! skips the bookkeeping of a [`Decision`]. The property tests check that both paths give equal results.

use std::{iter::once, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    decision::{Decision, report},
    step::Purpose,
};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::Engine,
        outcome::{Allowed, DecidedBy, Denied, Receipt, Related, Usage},
        resolved::{ResolvedCharge, ResolvedCharges},
    },
    model::{Charge, Kind, Scope},
    observe::Outcome,
    store::{Operation, redis::Caller},
};

/// Starts to enforce charges that each have a counter of their own.
#[inline(always)]
pub(crate) fn begin(engine: &Arc<Engine>, charges: ResolvedCharges, related: Related) -> Begun {
    match charges.into_inner() {
        Ok([only]) => begin_one(engine, only, related),
        Err(several) => begin_any(engine, several, related),
    }
}

#[inline(always)]
pub(crate) fn begin_one(engine: &Arc<Engine>, charge: ResolvedCharge, related: Related) -> Begun {
    if is_plain(&charge) && engine.named_block(&charge) == 0 {
        begin_plain(engine, charge, related)
    } else {
        begin_any(engine, [charge].into(), related)
    }
}

fn begin_any(engine: &Arc<Engine>, charges: ResolvedCharges, related: Related) -> Begun {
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
    let takes_one_operation = match quota.kind() {
        Kind::Rate(_) | Kind::BillingPeriod { .. } => {
            !quota.is_unlimited() && charge.limit.scope() != Scope::Leased
        }
        Kind::Slots => false,
    };
    takes_one_operation && charge.lookup.error().is_none() && charge.once.is_none()
}

#[inline(always)]
fn begin_plain(engine: &Arc<Engine>, charge: ResolvedCharge, related: Related) -> Begun {
    let Some(remote) = engine.remote_for(&charge) else {
        return Begun::Decided(match engine.memory.run_one(Operation::Charge, &charge) {
            (true, reading) => Ok(admit(engine.clone(), charge, reading, Account::Memory, related)),
            (false, reading) => Err(deny(engine, charge, reading, &Account::Memory)),
        });
    };
    if let Some(reading) = remote.local_state.repeat_lone_denial(&charge) {
        return Begun::Decided(Err(deny(engine, charge, reading, &Account::Redis)));
    }

    let tasks = charge.quota().is_billing_period().then(|| engine.tasks.clone());
    let engine = engine.clone();
    let remote = remote.clone();
    let decided = async move {
        let parts = || [charge.clone_in_force().into()].into();
        match remote.send(Operation::Charge, once(&*charge), parts, remote.deadline(), Caller::Request).await
        {
            Ok(answer) if answer.admitted => {
                Ok(admit(engine, charge, answer.first(), Account::Redis, related))
            }
            Ok(answer) => Err(deny(&engine, charge, answer.first(), &Account::Redis)),
            // The failure policy is rarely needed, so the general code applies it.
            Err(failure) => Ok(Allowed::new(Decision::after(failure, engine, charge).conclude()?, related)),
        }
    };
    Begun::Waiting(match tasks {
        Some(tasks) => Box::pin(tasks.finish_if_dropped(decided, |decided| {
            decided.iter().for_each(|allowed| allowed.receipt().refund_unserved());
        })),
        None => Box::pin(decided),
    })
}

#[inline(always)]
fn admit(
    engine: Arc<Engine>,
    charge: ResolvedCharge,
    reading: Reading,
    account: Account,
    related: Related,
) -> Allowed {
    report(&engine, &charge, &reading, Outcome::Allowed, Purpose::Enforce);
    if related.shadows.is_empty() && related.outer.is_none() {
        return Allowed::plain(Receipt::of_one(engine, charge, reading, account), related);
    }
    Allowed::new(Receipt::of_one(engine, charge, reading, account), related)
}

#[inline(always)]
fn deny(engine: &Engine, charge: ResolvedCharge, reading: Reading, account: &Account) -> Denied {
    report(engine, &charge, &reading, Outcome::Denied, Purpose::Enforce);
    let usage = Usage::new(charge, reading, account);
    engine.note_refusal(&usage.charge, &usage.reading, usage.decided_by == DecidedBy::Redis);
    Denied::over_quota([usage].into())
}
