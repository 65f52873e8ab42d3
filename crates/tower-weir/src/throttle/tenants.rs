//! How a throttle finds each call's tenant.

use std::fmt;

use crate::model::{Charge, Key};

/// Whether a [`Throttle`](super::Throttle) has tenants, for calls of type `R`.
pub trait Tenants<R> {
    #[doc(hidden)]
    fn apply(&self, charge: Charge, call: &R) -> Charge;
}

/// Marks a throttle that has none.
#[derive(Clone, Debug)]
pub struct NoTenants;

/// Marks a throttle that is [fair](super::ThrottleLayer::fair_by) to its tenants.
#[derive(Clone)]
pub struct FairBy<F>(pub(super) F);

impl<R> Tenants<R> for NoTenants {
    fn apply(&self, charge: Charge, _: &R) -> Charge {
        charge
    }
}

impl<R, F: Fn(&R) -> (Key, u32)> Tenants<R> for FairBy<F> {
    fn apply(&self, charge: Charge, call: &R) -> Charge {
        let (tenant, weight) = self.0(call);
        charge.fair_to(&tenant, weight)
    }
}

impl<F> fmt::Debug for FairBy<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairBy").finish_non_exhaustive()
    }
}
