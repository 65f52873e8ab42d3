//! Starts to decide a request's charges.
//!
//! Most requests have one plain charge. It needs no order of steps and has nothing to give back, so it takes a fast path that
//! skips the bookkeeping of a [`Decision`]. The property tests check that both paths give equal results.

use std::iter::once;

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
        outcome::{Allowed, Denied, Related},
        resolved::{ResolvedCharge, ResolvedCharges},
    },
    model::{Charge, Kind, LocalArc, Scope},
    observe::Outcome,
    store::{Operation, redis::Caller},
};

/// Starts to enforce charges that each have a counter of their own.
#[inline(always)]
pub(crate) fn begin(engine: &LocalArc<Engine>, charges: ResolvedCharges, related: Related) -> Begun {
    match charges.into_inner() {
        Ok([only]) => begin_one(engine, only, related),
        Err(several) => begin_any(engine, several, related),
    }
}

#[inline(always)]
pub(crate) fn begin_one(engine: &LocalArc<Engine>, charge: ResolvedCharge, related: Related) -> Begun {
    if !is_plain(&charge) || engine.named_block(&charge) > 0 {
        return begin_any(engine, [charge].into(), related);
    }
    let (is_admitted, reading, account) = match engine.remote_for(&charge) {
        None => {
            let (is_admitted, reading) = engine.memory.run_one(Operation::Charge, &charge);
            (is_admitted, reading, Account::Memory)
        }
        Some(remote) => match remote.local_state.repeat_lone_denial(&charge) {
            Some(reading) => (false, reading, Account::Redis),
            None => return Begun::Waiting(ask_redis(engine.clone(), charge, related)),
        },
    };
    note_outcome(engine, &charge, is_admitted, &reading, &account);
    Begun::Decided(match is_admitted {
        true => Ok(Allowed::of_one(engine.clone(), charge, reading, account, related)),
        false => Err(Denied::by_one(charge, reading, &account)),
    })
}

fn begin_any(engine: &LocalArc<Engine>, charges: ResolvedCharges, related: Related) -> Begun {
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
    Waiting(Deciding),
}

type Deciding = BoxFuture<'static, Result<Allowed, Denied>>;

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
fn ask_redis(engine: LocalArc<Engine>, charge: ResolvedCharge, related: Related) -> Deciding {
    let tasks = charge.quota().is_billing_period().then(|| engine.tasks.clone());
    let decided = async move {
        // The caller has already seen that the engine has Redis. Looking again is cheaper than being given a clone of the
        // handle, whose reference count all threads share.
        let Some(remote) = &engine.remote else {
            return begin_any(&engine, [charge].into(), related).finish().await;
        };
        let parts = || [charge.clone_in_force().into()].into();
        let result =
            remote.send(Operation::Charge, once(&*charge), parts, remote.deadline(), Caller::Request).await;
        let (is_admitted, reading) = match result {
            Ok(answer) => (answer.admitted, answer.first()),
            // The failure policy is rarely needed, so the general code applies it.
            Err(failure) => {
                return Ok(Allowed::new(Decision::after(failure, engine, charge).conclude()?, related));
            }
        };
        note_outcome(&engine, &charge, is_admitted, &reading, &Account::Redis);
        match is_admitted {
            true => Ok(Allowed::of_one(engine, charge, reading, Account::Redis, related)),
            false => Err(Denied::by_one(charge, reading, &Account::Redis)),
        }
    };
    match tasks {
        Some(tasks) => Box::pin(tasks.finish_if_dropped(decided, |decided| {
            decided.iter().for_each(|allowed| allowed.receipt().refund_unserved());
        })),
        None => Box::pin(decided),
    }
}

#[inline]
fn note_outcome(engine: &Engine, charge: &Charge, is_admitted: bool, reading: &Reading, account: &Account) {
    if is_admitted {
        report(engine, charge, reading, Outcome::Allowed, Purpose::Enforce);
    } else {
        report(engine, charge, reading, Outcome::Denied, Purpose::Enforce);
        engine.note_refusal(charge, reading, matches!(account, Account::Redis));
    }
}
