//! The one way down for a request's charges.

use std::sync::Arc;

use super::{begun::Begun, decision::Decision, lone, report::Purpose};
use crate::{
    limiter::{
        engine::Engine,
        outcome::{Allowed, Related},
    },
    model::Charges,
};

/// Starts to enforce charges that each have a counter of their own.
#[inline]
pub(crate) fn begin(engine: &Arc<Engine>, charges: Charges, related: Related) -> Begun {
    let charges = match charges.into_inner() {
        Ok([only]) if lone::is_plain(&only) => return lone::begin(engine, only, related),
        Ok(only) => only.into(),
        Err(several) => several,
    };
    let decision = Decision::begin(engine.clone(), charges, Purpose::Enforce);
    if decision.needs_redis() {
        return Begun::Waiting(Box::pin(async move { Ok(Allowed::new(decision.finish().await?, related)) }));
    }
    Begun::Decided(decision.conclude().map(|receipt| Allowed::new(receipt, related)))
}
