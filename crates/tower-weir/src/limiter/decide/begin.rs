//! The one way down for a request's charges.

use std::sync::Arc;

use super::{begun::Begun, decision::Decision, lone, report::Purpose};
use crate::{
    limiter::{
        engine::Engine,
        outcome::{Allowed, Related},
    },
    model::{Charge, Charges},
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
    if lone::is_plain(&charge) && engine.named_block(&charge) == 0 {
        lone::begin(engine, charge, related)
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
