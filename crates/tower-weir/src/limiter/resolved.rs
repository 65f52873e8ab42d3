//! A charge under the quota that is in force for one attempt.

use std::ops::Deref;

use smallvec::SmallVec;

use crate::model::{Charge, Limit, LookupState, charge};

/// The charges of one attempt, each on a counter of its own.
pub(crate) type ResolvedCharges = SmallVec<[ResolvedCharge; 1]>;

/// An override, a failure policy or waiting can each put another limit in place of the one that the caller asked for.
/// The caller's own request never changes, so that a later attempt resolves it afresh.
#[derive(Clone)]
pub(crate) struct ResolvedCharge {
    in_force: Charge,
    /// The caller's request, if that differs from the charge in force.
    request: Option<Box<Charge>>,
    /// Whether the request will wait and ask again if this charge does not fit.
    pub(super) is_waiting: bool,
}

impl ResolvedCharge {
    /// The request as it is, before anything has replaced its limit.
    #[inline(always)]
    pub(super) fn new(request: Charge) -> Self {
        Self { in_force: request, request: None, is_waiting: false }
    }

    /// Puts another charge in force.
    pub(super) fn replace(&mut self, in_force: Charge) {
        let replaced = std::mem::replace(&mut self.in_force, in_force);
        self.request.get_or_insert_with(|| Box::new(replaced));
    }

    /// Puts another limit in force, which must have the same counter.
    pub(super) fn replace_limit(&mut self, limit: Limit) {
        self.replace(Charge { limit, ..self.in_force.clone() });
    }

    /// Adds another charge on the same counter to this one.
    pub(super) fn absorb(&mut self, other: &Self) {
        let others_request = other.request();
        let [own, others] = [self.request().quota(), others_request.quota()];
        if own != others && own.is_billing_period() && others.is_billing_period() {
            let problem = format!(
                "one request has two billing periods of this name, \"{own}\" and \"{others}\", which would share one \
                 history and bill it twice; give each a name of its own"
            );
            self.in_force.lookup = charge::invalid(&self.in_force.limit, problem);
        }
        if let Some(request) =
            self.request.as_deref_mut().filter(|own| own.shares_counter_with(others_request))
        {
            *request = request.clone().merged_with(others_request);
        }
        self.in_force = self.in_force.clone().merged_with(&other.in_force);
    }

    /// What the caller asked for.
    pub(super) fn request(&self) -> &Charge {
        self.request.as_deref().unwrap_or(&self.in_force)
    }

    /// The caller's request for another cost.
    pub(super) fn request_for(&self, cost: u64) -> Charge {
        let request = self.request().clone().cost(cost);
        // The lookup is not made again, so its old result must not be remembered or reported a second time.
        let lookup = if request.lookup.has_failed() { request.lookup.clone() } else { LookupState::Unneeded };
        Charge { lookup, ..request }
    }

    pub(super) fn clone_in_force(&self) -> Charge {
        self.in_force.clone()
    }

    /// The same charge for another cost.
    pub(super) fn with_cost(mut self, cost: u64) -> Self {
        self.in_force = self.in_force.cost(cost);
        self
    }
}

impl Deref for ResolvedCharge {
    type Target = Charge;

    #[inline(always)]
    fn deref(&self) -> &Charge {
        &self.in_force
    }
}

/// It is part of the public [`Usage`](crate::Usage), whose readers only need the charge in force.
impl std::fmt::Debug for ResolvedCharge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.in_force.fmt(f)
    }
}
