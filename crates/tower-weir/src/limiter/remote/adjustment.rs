//! One change to a counter that is made whether or not it fits: a settlement, a record, a refund, the unspent part of a
//! lease, or usage that was admitted during an outage.

use tokio::sync::oneshot;

use crate::{
    algorithm::Reading,
    model::{
        Algorithm, Charge, DAY_MS, Key, Limit, MAX_UNITS, Made, OnceId, Quota, StoreError, charge::Tenant,
    },
    store::Operation,
};

/// Gets the result of an adjustment's first try.
pub(super) type Waiter = oneshot::Sender<Result<Reading, StoreError>>;

pub(super) struct Adjustment {
    pub(super) limit: Limit,
    pub(super) key: Key,
    tenant: Option<Box<Tenant>>,
    /// A refund has negative units.
    pub(super) units: i64,
    /// When the units were used.
    pub(super) made: Made,
    /// Whether Redis is told those times. If it is not, it counts the units at its own present.
    is_dated: bool,
    /// The refund tag of the admission that a refund undoes, or [`Reading::LATEST`] if that is not known.
    refund_tag: u64,
    /// Whether this refunds usage that may not have reached Redis yet. Redis stops a refund at zero, so such a refund
    /// must wait for that usage.
    pub(super) waits_for_usage: bool,
    /// A billing period's units from before a reset are still sent for the invoice, but they no longer count against
    /// the limit in this instance.
    pub(super) is_reset: bool,
    /// With an id, it is safe to send again. It is then never merged, as its units must stay the same.
    pub(super) once: Option<Box<OnceId>>,
    /// Whether Redis has never told this instance of the key, so that it may be one of a flood.
    pub(super) is_new_key: bool,
    /// Whether the log has it already.
    pub(super) is_logged: bool,
    /// For a charge whose call is unconfirmed, the units of its cost that no caller was served.
    pub(super) unserved: u64,
    /// This is `None` after the first try. An adjustment is not merged before, as its waiter needs its own reading.
    pub(super) waiter: Option<Waiter>,
}

impl Adjustment {
    /// Forces or refunds the charge's cost, as the `operation` says. `now` is by the wall clock.
    pub(super) fn new(operation: Operation, charge: &Charge, now: u64) -> Self {
        let made = operation.made(charge).filter(|_| charge.quota().is_long_window());
        let (units, refund_tag) = match operation {
            Operation::Refund { tag } => (-(charge.cost as i64), tag),
            _ => (charge.cost as i64, 0),
        };
        Self {
            limit: charge.limit.clone(),
            key: charge.key.clone(),
            tenant: charge.tenant.clone(),
            units,
            made: made.unwrap_or(Made::at(now)),
            is_dated: made.is_some(),
            refund_tag,
            waits_for_usage: refund_tag == Reading::LATEST,
            is_reset: false,
            once: charge.once.clone(),
            is_new_key: false,
            is_logged: false,
            unserved: 0,
            waiter: None,
        }
    }

    /// The same for units that the local policy admitted at this `time`, in memory.
    pub(super) fn of_local_units(units: i64, charge: &Charge, time: u64) -> Self {
        let refund_tag = if units < 0 { Reading::LATEST } else { 0 };
        Self { units, refund_tag, ..Self::new(Operation::Force, charge, time) }
    }

    /// The same adjustment, without its waiter.
    pub(super) fn copy(&self) -> Self {
        let Self { limit, key, tenant, once, .. } = self;
        Self {
            limit: limit.clone(),
            key: key.clone(),
            tenant: tenant.clone(),
            once: once.clone(),
            waiter: None,
            ..*self
        }
    }

    /// Ends the first try, if this is one, and says whether it was. From now on, Redis is told when the units of a long
    /// window were used.
    pub(super) fn postpone(&mut self, error: Option<&StoreError>) -> bool {
        self.is_dated = self.limit.quota().is_long_window();
        let Some(waiter) = self.waiter.take() else { return false };
        if let Some(error) = error {
            let _ = waiter.send(Err(error.clone()));
        }
        true
    }

    /// The call to Redis that makes this adjustment.
    pub(super) fn to_call(&self) -> (Operation, Charge) {
        let made = self.is_dated.then_some(self.made);
        let tag = made.map_or(self.refund_tag, |made| self.limit.quota().window(made.first).start);
        let operation = if self.units < 0 { Operation::Refund { tag } } else { Operation::Force };
        let charge = Charge::of(self.limit.clone(), self.key.clone());
        let charge = Charge { tenant: self.tenant.clone(), once: self.once.clone(), ..charge };
        (operation, charge.cost(self.units.unsigned_abs()).made(made))
    }

    /// Whether the units would no longer count if they reached Redis now. A billing period's always do.
    pub(super) fn has_expired(&self, now: u64) -> bool {
        let quota = self.limit.quota();
        let ends = match quota.algorithm() {
            Algorithm::FixedWindow => quota.window(self.made.first).end,
            _ => self.made.last.saturating_add(quota.counts_for_ms()),
        };
        self.waiter.is_none() && !quota.is_billing_period() && now >= ends
    }

    /// Whether Redis would count the two in the same place. A billing period's usage is also kept apart by UTC day, and
    /// by the credits that it may take. So Redis dates it and takes credits for it as it would have at once.
    pub(super) fn is_in_same_place(&self, other: &Self) -> bool {
        let credit_terms = |quota: Quota| {
            (quota.credits() > 0 || quota.is_uncapped()).then(|| (quota.credits(), quota.limit()))
        };
        let place = |one: &Self| {
            let quota = one.limit.quota();
            let day = quota.is_billing_period().then_some(one.made.first / DAY_MS);
            let tenant = one.tenant.as_ref().map(|tenant| tenant.counter);
            (quota.window(one.made.first).start, day, credit_terms(quota), tenant, one.is_reset)
        };
        place(self) == place(other)
    }

    /// Whether one sum does the same as this adjustment followed by a `later` one in the same place.
    pub(super) fn can_merge(&self, later: &Self) -> bool {
        if [self, later].iter().any(|one| one.waiter.is_some() || one.once.is_some()) {
            return false;
        }
        if !self.limit.quota().is_long_window() {
            let is_alike = self.units.signum() == later.units.signum() && self.refund_tag == later.refund_tag;
            return is_alike || self.units > 0 && later.refund_tag == Reading::LATEST;
        }
        // A refund of the latest units may be more than the key has used, and must not cancel later usage.
        self.refund_tag != Reading::LATEST || later.units < 0
    }

    pub(super) fn merge(&mut self, later: &Self) {
        self.units = (self.units + later.units).clamp(-(MAX_UNITS as i64), MAX_UNITS as i64);
        let first = self.made.first.min(later.made.first);
        let last = self.made.last.max(later.made.last);
        self.made = Made { first, last };
        self.waits_for_usage = self.units < 0 && (self.waits_for_usage || later.waits_for_usage);
        if self.units < 0 && later.refund_tag == Reading::LATEST {
            self.refund_tag = Reading::LATEST;
        }
    }
}

/// The call that gives back `units` of a charge that was `paid`, and got this `reading`.
pub(crate) fn refund_of(paid: &Charge, reading: &Reading, units: u64) -> (Operation, Charge) {
    (Operation::Refund { tag: reading.refund_tag }, paid.clone().cost(units).made(None))
}
