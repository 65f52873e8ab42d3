//! Finds the quota that is in force for each charge. Every operation on a counter starts here.

use futures_util::future::try_join_all;

use super::{
    decide::{self, Begun, Decision, Purpose},
    engine::Engine,
    outcome::{Denied, Receipt, Related, Usage},
    resolved::{ResolvedCharge, ResolvedCharges},
};
use crate::{
    algorithm::Reading,
    model::{
        Algorithm, Charge, Charges, FailurePolicy, LocalArc, LookupState, Made, StoreError, StoreErrorKind,
        quote,
    },
    observe::metrics,
    store::Operation,
};

/// Charges under the quotas that are in force now. Remembered plans and live overrides are applied here and nowhere else, so nothing
/// that reaches a store can miss one, or get one twice.
pub(crate) struct Attempt<'a> {
    pub(super) engine: &'a LocalArc<Engine>,
    pub(crate) charges: ResolvedCharges,
}

impl<'a> Attempt<'a> {
    #[inline(always)]
    pub(super) fn start(engine: &'a LocalArc<Engine>, charges: Charges) -> Self {
        let mut charges: ResolvedCharges = charges.into_iter().map(ResolvedCharge::new).collect();
        charges.iter_mut().for_each(|charge| resolve(engine, charge));
        if charges.len() > 1 {
            keep_counters_apart(&mut charges);
        }
        Self { engine, charges }
    }

    /// Leaves the charges under the quotas that they have, to reach a counter that an override hides.
    #[cfg(feature = "toml")]
    pub(super) fn as_given(engine: &'a LocalArc<Engine>, charges: Charges) -> Self {
        engine.keep_maintaining();
        Self { engine, charges: charges.into_iter().map(ResolvedCharge::new).collect() }
    }

    /// Starts and [decides](Self::decide) a lone charge, as most requests have. Moving it into a list and out again would cost 2%.
    #[inline(always)]
    pub(super) fn decide_one(engine: &LocalArc<Engine>, charge: Charge, related: Related) -> Begun {
        let mut charge = ResolvedCharge::new(charge);
        resolve(engine, &mut charge);
        engine.note_request(&charge);
        decide::begin_one(engine, charge, related)
    }

    /// Merges charges for the same counter, because a decision needs one charge for each. A set of rules never gives
    /// two for one counter.
    pub(super) fn merged(self) -> Self {
        if self.charges.len() < 2 {
            return self;
        }
        let mut merged = ResolvedCharges::new();
        for charge in self.charges {
            match merged.iter_mut().find(|known| known.shares_counter_with(&charge)) {
                Some(known) => known.absorb(&charge),
                None => merged.push(charge),
            }
        }
        Self { charges: merged, ..self }
    }

    /// Starts to enforce the charges, all or none.
    #[inline(always)]
    pub(crate) fn decide(self, related: Related) -> Begun {
        self.charges.iter().for_each(|charge| self.engine.note_request(charge));
        decide::begin(self.engine, self.charges, related)
    }

    /// Enforces the charges, for a caller that needs only what was paid.
    pub(super) async fn decide_alone(self) -> Result<Receipt, Denied> {
        Decision::begin(self.engine.clone(), self.charges, Purpose::Enforce).finish().await
    }

    pub(super) async fn decide_in_shadow(mut self) -> Result<Receipt, Denied> {
        // A rule that is only being tried must send no customer a mail.
        for charge in self.charges.iter_mut().filter(|charge| !charge.limit.thresholds().is_empty()) {
            charge.replace_limit(charge.limit.clone().notify_at([]));
        }
        Decision::begin(self.engine.clone(), self.charges, Purpose::Shadow).finish().await
    }

    /// Reads the counter of one of the charges.
    pub(crate) async fn peek(&self, charge: &Charge) -> Result<Usage, StoreError> {
        charge.check_counter()?;
        let (reading, account) = self.engine.peek(charge).await?;
        let mut usage = Usage::new(ResolvedCharge::new(charge.clone()), reading, &account);
        if let blocked @ 1.. = self.engine.named_block(charge) {
            usage.reading = Reading { used: usage.used(), ..reading }.blocked_for(blocked);
        }
        Ok(usage)
    }

    /// Forces or refunds each charge by itself. All are queued at once, and the future returns each counter's usage
    /// afterwards.
    pub(super) fn adjust(
        self,
        operation: Operation,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + use<'a> {
        let engine = self.engine;
        try_join_all(Vec::from_iter(self.charges.into_iter().map(|resolved| {
            let mut charge = resolved.clone_in_force();
            let checked = charge.check_counter().and_then(|()| date(&mut charge, engine.clock.wall_ms()));
            let counts = checked.inspect_err(|error| {
                engine.problems.store_error(error);
                metrics::uncounted(error.kind().label());
            });
            let started = counts.and_then(|counts| {
                engine.adjust(operation, &charge.clone().cost(charge.cost * u64::from(counts)))
            });
            async move {
                let (account, settling) = started?;
                let reading = engine.settled(&charge, &account, settling).await?;
                Ok(Usage::new(resolved, reading, &account))
            }
        })))
    }
}

/// Keeps the time at which a charge was made only if it is for a billing period. Returns whether its units still
/// count.
fn date(charge: &mut Charge, now: u64) -> Result<bool, StoreError> {
    let Some(made) = charge.made.take() else { return Ok(true) };
    let quota = charge.quota();
    let at = made.first.min(now);
    if !quota.is_billing_period() {
        return Ok(if quota.algorithm() == Algorithm::FixedWindow {
            at >= quota.window(now).start
        } else {
            now - at < quota.counts_for_ms()
        });
    }
    if now - at >= quota.remembers_ms() {
        let name = quote(charge.limit.name());
        let days = quota.remembers_ms() / 86_400_000;
        let problem = format!(
            "limit {name} keeps {days} days, and `made_at` is before those; check the time and its unit"
        );
        return Err(StoreError::new(StoreErrorKind::Invalid, problem));
    }
    charge.made = Some(Box::new(Made::at(at)));
    Ok(true)
}

#[inline]
fn resolve(engine: &Engine, charge: &mut ResolvedCharge) {
    engine.keep_maintaining();
    if !matches!(charge.lookup, LookupState::Unneeded) {
        *charge = ResolvedCharge::new(after_lookup(engine, charge.clone_in_force()));
    }
    if let Some(overridden) = engine.overrides.as_ref().and_then(|overrides| overrides.apply(charge)) {
        charge.replace(overridden);
    }
}

/// An override belongs to a limit's name, and a request can have several counters of that name. The override then applies
/// only to the one whose period is nearest to its own. `unlimited` lifts them all.
fn keep_counters_apart(charges: &mut ResolvedCharges) {
    for index in 0..charges.len() {
        let charge = &charges[index];
        let (request, quota) = (charge.request(), charge.quota());
        if quota == request.quota() || quota.is_unlimited() || quota.is_uncapped() {
            continue;
        }
        let distance = |other: &Charge| {
            let periods = [other.quota().period_ms(), quota.period_ms()].map(|period| (period as f64).ln());
            (periods[0] - periods[1]).abs()
        };
        let rank = |other: &Charge| (distance(other), other.counter != charge.counter, other.quota().tag());
        let is_nearer = |other: &Charge| {
            other.key == request.key
                && other.limit.name() == request.limit.name()
                && rank(other) < rank(request)
                && other.counter != request.counter
        };
        if charges.iter().map(ResolvedCharge::request).any(is_nearer) {
            charges[index] = ResolvedCharge::new(request.clone());
        }
    }
}

/// Remembers the plan that a lookup has found, or uses the remembered one if the lookup has failed.
fn after_lookup(engine: &Engine, charge: Charge) -> Charge {
    let is_local = engine.policy_of(&charge.limit) == FailurePolicy::Local;
    match &charge.lookup {
        LookupState::FoundQuota => {
            engine.plans.remember(&charge);
            if let Some(remote) = &engine.remote {
                remote.local_state.note_plan(&charge, charge.quota());
            }
            charge
        }
        LookupState::QuotaFailed(_) if is_local => match engine.plans.recall(&charge) {
            Some(quota) => charge.with_known_quota(quota),
            None => charge,
        },
        // The pool is known, and counting in a second one here would let more than its limit pass.
        LookupState::TenantFailed(error) if is_local => {
            Charge { lookup: LookupState::QuotaRecalled(error.clone()), ..charge }
        }
        _ => charge,
    }
}
