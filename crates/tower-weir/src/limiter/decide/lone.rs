//! Decides a request that has one charge, as most do.
//!
//! It needs no order of steps and has nothing to give back, so this skips the bookkeeping of a
//! [`Decision`]. Anything unusual is handed to one, and the property tests hold the two to equal results.

use std::{iter::once, sync::Arc};

use smallvec::smallvec;

use super::{
    decision::{self, Begun, Decision, Purpose},
    pending::Account,
};
use crate::{
    algorithm::Reading,
    limiter::{
        engine::Engine,
        outcome::{Allowed, DecidedBy, Denied, Receipt, Related, Usage},
    },
    model::{Charge, Scope},
    observe::Outcome,
    store::{Operation, redis::Caller},
};

pub(crate) fn begin(engine: &Arc<Engine>, charge: Charge, related: Related) -> Begun {
    let quota = charge.quota();
    if charge.lookup_error.is_some()
        || quota.is_unlimited()
        || quota.is_concurrent()
        || charge.limit.scope() == Scope::Leased
    {
        return Decision::begin(engine.clone(), smallvec![charge], Purpose::Enforce).into_begun(related);
    }
    let Some(remote) = engine.remote_for(&charge) else {
        return Begun::Decided(match engine.memory.run_one(Operation::Charge, &charge) {
            (true, reading) => Ok(admit(engine.clone(), charge, reading, Account::Memory, related)),
            (false, reading) => Err(deny(charge, reading, DecidedBy::Local)),
        });
    };
    if let Some(reading) = remote.recent.recall_one(&charge) {
        return Begun::Decided(Err(deny(charge, reading, DecidedBy::Redis)));
    }

    let engine = engine.clone();
    Begun::Waiting(Box::pin(async move {
        let result = match &engine.remote {
            Some(remote) => remote.charge(once(&charge), remote.store.deadline(), Caller::Request).await,
            None => Ok(engine.memory.run(Operation::Charge, once(&charge))),
        };
        match result {
            Ok(answer) if answer.admitted => {
                Ok(admit(engine, charge, answer.first(), Account::Redis, related))
            }
            Ok(answer) => Err(deny(charge, answer.first(), DecidedBy::Redis)),
            Err(failure) => Ok(Allowed::new(Decision::after(failure, engine, charge).conclude()?, related)),
        }
    }))
}

#[inline]
fn admit(
    engine: Arc<Engine>,
    charge: Charge,
    reading: Reading,
    account: Account,
    related: Related,
) -> Allowed {
    decision::observe(&charge, &reading, Outcome::Allowed, Purpose::Enforce);
    Allowed::new(Receipt::of_one(engine, charge, reading, account), related)
}

#[inline]
fn deny(charge: Charge, reading: Reading, decided_by: DecidedBy) -> Denied {
    decision::observe(&charge, &reading, Outcome::Denied, Purpose::Enforce);
    Denied::over_quota([Usage { charge, reading, decided_by }].into())
}
