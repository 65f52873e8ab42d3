//! Decides one request's charges, all or none, and reports the result to the metrics, the activity and the log. The steps that wait for
//! Redis are in `redis_step`.

use smallvec::SmallVec;

use super::{
    policy,
    step::{self, Group, Groups, Pending, Purpose, State, Step, Turn, next_step},
};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::Engine,
        outcome::{DecidedBy, Denied, Receipt},
        remote::Need,
        resolved::{ResolvedCharge, ResolvedCharges},
        slots::Slot,
    },
    model::{
        Algorithm, Charge, FailurePolicy, LocalArc, LookupState, Quota, Scope, StoreError, StoreErrorKind,
    },
    observe::{Outcome, metrics},
    store::{Answer, Operation},
};

pub(crate) struct Decision {
    pub(super) engine: LocalArc<Engine>,
    pub(super) pending: SmallVec<[Pending; 1]>,
    pub(super) purpose: Purpose,
    /// The groups that go to Redis next. It is empty once the request is decided.
    pub(super) for_redis: Groups,
}

impl Decision {
    /// Starts on charges that each have a counter of their own, and goes as far as it can without waiting.
    pub(crate) fn begin(engine: LocalArc<Engine>, charges: ResolvedCharges, purpose: Purpose) -> Self {
        let pending = charges.into_iter().map(|charge| first_state(&engine, charge, purpose)).collect();
        let mut decision = Self { engine, pending, purpose, for_redis: Groups::new() };
        decision.repeat_denials();
        decision.take_local_steps();
        decision
    }

    pub(super) fn needs_redis(&self) -> bool {
        !self.for_redis.is_empty()
    }

    /// The result of a decision that does not [need Redis](Self::needs_redis).
    pub(super) fn conclude(mut self) -> Result<Receipt, Denied> {
        let is_denied = self.pending.iter().any(Pending::denies);
        if is_denied {
            self.give_back();
        }
        let is_over = self
            .pending
            .iter()
            .any(|pending| pending.denies() && !matches!(pending.state, State::FailedClosed));
        for pending in self.counted().filter(|_| !(is_over && self.purpose.is_a_try())) {
            report(&self.engine, &pending.charge, &pending.reading(), pending.outcome(), self.purpose);
            if let (Some(error), false, Purpose::Enforce | Purpose::Try | Purpose::TryOutbound) =
                (&pending.error, is_denied, self.purpose)
            {
                metrics::uncounted(error.kind().label());
            }
        }
        if !is_denied {
            return Ok(self.into_receipt());
        }
        let is_in_doubt = self.pending.iter().any(Pending::is_in_doubt);
        // If a quota is known to be exceeded, the denial reports that and not the outage.
        let mut denying = self.pending.iter().filter(|pending| pending.denies());
        if denying.clone().all(|pending| matches!(pending.state, State::FailedClosed))
            && let Some(error) = denying.find_map(|pending| pending.error.clone())
        {
            return Err(Denied::unavailable(error).in_doubt(is_in_doubt));
        }
        let usages: SmallVec<[_; 1]> = self.pending.into_iter().filter_map(Pending::into_usage).collect();
        if self.purpose == Purpose::Enforce {
            usages.iter().for_each(|usage| {
                self.engine.note_refusal(&usage.charge, &usage.reading, usage.decided_by == DecidedBy::Redis)
            });
        }
        Err(Denied::over_quota(usages).in_doubt(is_in_doubt))
    }

    /// Each charge of an admitted request was paid, unlimited, or let through by the open policy.
    fn into_receipt(self) -> Receipt {
        let mut receipt = Receipt::new(self.engine);
        receipt.is_in_doubt = self.pending.iter().any(Pending::is_in_doubt);
        for Pending { charge, state, error, slot, .. } in self.pending {
            receipt.slots.extend(slot);
            receipt.error = receipt.error.or(error);
            match state {
                State::Paid(reading, account) => receipt.add_payment(charge, reading, account),
                state => receipt.add_unpaid(charge.limit.clone(), matches!(state, State::FailedOpen)),
            }
        }
        receipt
    }

    pub(super) fn counted(&self) -> impl Iterator<Item = &Pending> {
        self.pending.iter().filter(|pending| !matches!(pending.state, State::Unlimited))
    }

    /// Denies the request without a call if Redis has just denied the same charges.
    fn repeat_denials(&mut self) {
        let Some(remote) =
            self.engine.remote.as_deref().filter(|remote| remote.local_state.may_repeat_denials())
        else {
            return;
        };
        for group in step::redis_groups(&self.pending, remote.store.is_sharded()) {
            // A request that fits in one script would get a reading for every charge from Redis, so all of its
            // charges must be remembered. For any other request one remembered denial is enough, as some of its
            // charges would be made elsewhere first. One is also enough for a request with slots, whose answers are
            // never remembered.
            let has_slots = self.pending.iter().any(Pending::takes_slots);
            let need =
                if group.len() == self.counted().count() && !has_slots { Need::All } else { Need::Any };
            let Some(readings) = remote.local_state.repeat_denial(step::charges(&self.pending, &group), need)
            else {
                continue;
            };
            for (&index, reading) in group.iter().zip(readings) {
                if let Some(reading) = reading {
                    self.pending[index].state = State::Read(reading, DecidedBy::Redis);
                }
            }
        }
    }

    /// Takes every step until the next one is for Redis.
    pub(super) fn take_local_steps(&mut self) {
        let sharded = self.engine.remote.as_ref().is_some_and(|remote| remote.store.is_sharded());
        self.for_redis = loop {
            match next_step(&self.pending, sharded) {
                Some(Step::Test(group)) => {
                    let fits = self.in_memory(Operation::Peek, &group).readings.iter().all(Reading::fits);
                    // A group that does not fit is run at once, so that it gets its denial and starts its block.
                    self.set_turn(&group, if fits { Turn::MemoryLast } else { Turn::Memory });
                }
                Some(Step::ChargeMemory(group)) => {
                    let answer = self.in_memory(Operation::Charge, &group);
                    step::record(&mut self.pending, &group, &answer, &Account::Memory);
                    for &index in &group {
                        let pending = &mut self.pending[index];
                        pending.slot = (answer.admitted && pending.takes_slots())
                            .then(|| Slot::in_memory(&self.engine.slots, &pending.charge));
                        policy::after_memory(&self.engine, pending);
                    }
                }
                Some(Step::ChargeRedis(groups)) => break groups,
                None => break Groups::new(),
            }
        };
    }

    fn in_memory(&self, operation: Operation, group: &Group) -> Answer {
        self.engine.memory.run(operation, step::charges(&self.pending, group))
    }

    pub(super) fn set_turn(&mut self, group: &Group, turn: Turn) {
        for &index in group {
            self.pending[index].state = State::Waiting(turn);
        }
    }

    /// Undoes the charges that were made before another one denied the request.
    fn give_back(&mut self) {
        for Pending { charge, state, slot, .. } in &mut self.pending {
            let State::Paid(reading, account) = state else { continue };
            self.engine.settle(charge, reading, account, 0);
            *slot = None;
            *reading = reading.given_back(&charge.quota(), charge.cost);
            *state = State::Read(*reading, DecidedBy::of(account));
        }
    }
}

/// The state of a charge before any store is asked.
fn first_state(engine: &Engine, mut charge: ResolvedCharge, purpose: Purpose) -> Pending {
    if let blocked @ 1.. = engine.named_block(&charge) {
        // No header can describe an unlimited quota, and for now this one allows nothing.
        if charge.quota().is_unlimited() {
            charge.replace(charge.clone_in_force().with_known_quota(Quota::per_second(0)));
        }
        return Pending::new(charge, State::Read(Reading::default().blocked_for(blocked), DecidedBy::Local));
    }
    if charge.once.is_some() {
        let problem = "a check or a reservation cannot have an id; give `once` only to `record` and `refund`";
        let error = StoreError::new(StoreErrorKind::Invalid, problem);
        engine.problems.store_error(&error);
        return Pending { error: Some(error), ..Pending::new(charge, State::FailedClosed) };
    }
    if let Some(error) = charge.lookup.error().cloned() {
        engine.problems.store_error(&error);
        if let LookupState::Invalid(_) = charge.lookup {
            return Pending { error: Some(error), ..Pending::new(charge, State::FailedClosed) };
        }
        if charge.lookup.has_failed() {
            let mut pending = Pending::new(charge, State::FailedOpen);
            policy::apply(engine, &mut pending, error, purpose);
            return pending;
        }
    }
    if let (Purpose::TryOutbound, Some(remote)) = (purpose, engine.remote_for(&charge))
        && engine.policy_of(&charge.limit) == FailurePolicy::Local
    {
        remote.callers.note_call(&charge.limit);
    }
    let state = if charge.quota().is_unlimited() {
        State::Unlimited
    } else if engine.remote_for(&charge).is_none() {
        let is_leaky = charge.quota().algorithm() == Algorithm::LeakyBucket;
        State::Waiting(if is_leaky { Turn::MemoryTest } else { Turn::Memory })
    } else if let (Some(leases), Scope::Leased) = (&engine.leases, charge.limit.scope())
        && let Some((reading, lease)) = leases.spend(&charge)
    {
        State::Paid(reading, Account::Lease(lease))
    } else {
        State::Waiting(Turn::Redis)
    };
    Pending::new(charge, state)
}

pub(crate) fn report(
    engine: &Engine,
    charge: &Charge,
    reading: &Reading,
    outcome: Outcome,
    purpose: Purpose,
) {
    let is_shadow = purpose == Purpose::Shadow;
    let denies = outcome.denies();
    metrics::decision(&charge.limit, is_shadow, outcome);
    if let Some(activity) = &engine.activity {
        activity.count(charge, outcome, is_shadow);
    }
    let limit = &charge.limit;
    let key = &charge.key;
    let outcome = outcome.label();
    let tenant = || charge.tenant.as_ref().map(|tenant| tracing::field::display(&tenant.key));
    if !denies {
        tracing::trace!(limit = limit.name(), %key, tenant = tenant(), outcome, remaining = reading.remaining, "limit checked");
    } else if is_shadow {
        tracing::info!(limit = limit.name(), %key, tenant = tenant(), outcome, "a shadow limit would have denied the request");
    } else {
        tracing::debug!(limit = limit.name(), %key, tenant = tenant(), outcome, retry_after = ?reading.retry_after(), "request denied");
    }
}
