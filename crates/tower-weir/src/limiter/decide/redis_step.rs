//! The steps of a [`Decision`] that wait for Redis.

use std::time::Duration;

use futures_util::future::{Either, join_all};
use smallvec::{SmallVec, smallvec};
use tokio::time::{Instant, sleep_until};

use super::{
    decision::Decision,
    policy,
    step::{self, Group, Groups, Pending, Purpose, State, Turn},
};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::Engine,
        outcome::{Denied, Receipt},
        remote::Remote,
        resolved::ResolvedCharge,
        slots::{Reply, Slot},
    },
    model::LocalArc,
    store::{
        Answer, Detail, Operation, Part, Parts,
        redis::{Caller, Failure},
    },
};

/// The indices of the charges that are retried if their slots are refused. The first try runs
/// without the limit's block, so that a wrong refusal does not start one.
type Retryable = SmallVec<[usize; 1]>;

impl Decision {
    /// Decides one charge by its failure policy, after Redis has failed to decide it.
    pub(crate) fn after(failure: Failure, engine: LocalArc<Engine>, charge: ResolvedCharge) -> Self {
        let pending = smallvec![Pending::new(charge, State::Waiting(Turn::Redis))];
        let mut decision = Self { engine, pending, purpose: Purpose::Enforce, for_redis: Groups::new() };
        decision.record_redis(&smallvec![0], Err(failure));
        decision.take_local_steps();
        decision
    }

    /// Asks Redis, if that is needed, and gives the result.
    pub(crate) fn finish(self) -> impl Future<Output = Result<Receipt, Denied>> + Send {
        // One script is all or none by itself, so the caller may drop such a request while it waits. Other requests are
        // finished in the background if their caller hangs up. Slots need their answer, so that exactly what was granted is
        // freed. A billing period needs it to refund the charge. A request of several steps must not be left half charged,
        // and its part in memory is charged before the first poll.
        let is_one_script = self.for_redis.first().is_none_or(|group| {
            let needs_answer =
                |pending: &Pending| pending.takes_slots() || pending.charge.quota().is_billing_period();
            group.len() == self.counted().count() && !self.pending.iter().any(needs_answer)
        });
        if is_one_script {
            return Either::Left(self.finish_one_script());
        }
        Either::Right(self.engine.tasks.clone().finish_if_dropped(self.finish_steps(None), refund_unserved))
    }

    async fn finish_one_script(mut self) -> Result<Receipt, Denied> {
        let Some(remote) = self.engine.remote.clone().filter(|_| self.needs_redis()) else {
            return self.conclude();
        };
        let deadline = remote.deadline();
        self.take_redis_step(&remote, deadline, &mut None).await;
        if !self.needs_redis() {
            return self.conclude();
        }
        // Redis has refused to take the charges in one script, so they are now sent one by one.
        self.engine.tasks.clone().finish_if_dropped(self.finish_steps(Some(deadline)), refund_unserved).await
    }

    async fn finish_steps(mut self, deadline: Option<Instant>) -> Result<Receipt, Denied> {
        let Some(remote) = self.engine.remote.clone() else { return self.conclude() };
        let mut deadline = deadline.unwrap_or_else(|| remote.deadline());
        let mut slot_retry = None;
        while self.needs_redis() {
            if self.take_redis_step(&remote, deadline, &mut slot_retry).await
                && let Some(slot_retry) = &slot_retry
            {
                sleep_until(slot_retry.try_at).await;
                // Running out of time here would turn a refusal into an admission by the failure policy.
                deadline = remote.store.deadline();
            }
        }
        self.conclude()
    }

    /// Returns whether slots were refused that will be retried.
    async fn take_redis_step(
        &mut self,
        remote: &Remote,
        deadline: Instant,
        slot_retry: &mut Option<SlotRetry>,
    ) -> bool {
        let groups = std::mem::take(&mut self.for_redis);
        let mut retryable = Retryable::new();
        let parts_of =
            |group: &Group| group.iter().map(|&index| self.part(index, slot_retry, &mut retryable)).collect();
        let parts: SmallVec<[Parts; 1]> = groups.iter().map(parts_of).collect();
        let results: SmallVec<[_; 1]> = match &parts[..] {
            [only] => smallvec![self.in_redis(remote, only, deadline).await],
            _ => join_all(parts.iter().map(|parts| self.in_redis(remote, parts, deadline))).await.into(),
        };
        for (group, result) in groups.iter().zip(results) {
            self.record_redis(group, result);
        }
        let will_retry =
            slot_retry.as_mut().is_some_and(|slot_retry| self.plan_retry(&groups, &retryable, slot_retry));
        self.take_local_steps();
        will_retry
    }

    /// Makes a pending charge into what is sent to Redis. If it is for slots, they now count as asked for.
    fn part(&mut self, index: usize, slot_retry: &mut Option<SlotRetry>, retryable: &mut Retryable) -> Part {
        let slots = &self.engine.slots;
        let pending = &mut self.pending[index];
        let mut part = Part::from(pending.charge.clone_in_force());
        let is_waiting = pending.charge.is_waiting;
        let asked = pending.takes_slots().then(|| Slot::ask(slots, &part.charge, is_waiting));
        let Some((slot, statements)) = asked.flatten() else { return part };
        pending.slot = Some(slot);
        part.detail = Detail::Slots(Box::new(statements));
        if !is_waiting
            && slots.holdings.as_ref().is_some_and(|holdings| holdings.may_refuse_wrongly(&part.charge))
            && !slot_retry.get_or_insert_with(|| SlotRetry::new(Instant::now())).is_last
        {
            part.charge.limit = part.charge.limit.without_block();
            retryable.push(index);
        }
        part
    }

    /// Queues the refused groups again if only `retryable` slots were refused. Returns whether it did.
    fn plan_retry(&mut self, groups: &Groups, retryable: &Retryable, slot_retry: &mut SlotRetry) -> bool {
        let Some(holdings) = self.engine.slots.holdings.clone() else { return false };
        let refused = || self.pending.iter().enumerate().filter(|(_, pending)| pending.denies());
        if slot_retry.is_last {
            let slots = refused().filter(|(_, pending)| pending.takes_slots());
            slots.for_each(|(_, pending)| holdings.refused_for_certain(&pending.charge));
            return false;
        }
        let is_worth_it = |(index, pending): (usize, &Pending)| {
            let Reading { blocked, retry, .. } = pending.reading();
            retryable.contains(&index)
                && (blocked, pending.error.is_some()) == (0, false)
                && retry != Reading::NEVER
                // The first try ran without the limit's block, so only a retry can start it.
                && (pending.charge.limit.block_ms() > 0 || holdings.may_refuse_wrongly(&pending.charge))
        };
        if refused().next().is_none() || !refused().all(is_worth_it) {
            return false;
        }
        slot_retry.plan(Instant::now());
        for group in groups {
            if group.iter().any(|&index| self.pending[index].denies()) {
                self.set_turn(group, Turn::Redis);
            }
        }
        true
    }

    async fn in_redis(&self, remote: &Remote, parts: &Parts, deadline: Instant) -> Result<Answer, Failure> {
        let caller = if self.purpose == Purpose::Shadow { Caller::Background } else { Caller::Request };
        let charges = parts.iter().map(|part| &part.charge);
        remote.send(Operation::Charge, charges, || parts.clone(), deadline, caller).await
    }

    fn record_redis(&mut self, group: &Group, result: Result<Answer, Failure>) {
        let reply = match &result {
            Ok(answer) if answer.admitted => Reply::Done,
            Ok(_) => Reply::Refused,
            Err(failure) if failure.may_have_run() => Reply::MayHaveRun,
            Err(_) => Reply::NotRun,
        };
        for &index in group {
            let slot = &mut self.pending[index].slot;
            *slot = slot.take().and_then(|slot| slot.answered(reply));
        }
        match result {
            Ok(answer) => step::record(&mut self.pending, group, &answer, &Account::Redis),
            Err(Failure::Split) if group.len() > 1 => self.set_turn(group, Turn::RedisAlone),
            Err(failure) => {
                let error = failure.clone().into_error();
                self.engine.problems.store_error(&error);
                for (position, &index) in group.iter().enumerate() {
                    if let Some(remote) = &self.engine.remote {
                        self.pending[index].doubt =
                            remote.doubt(&self.pending[index].charge, position, &failure);
                    }
                    policy::apply(&self.engine, &mut self.pending[index], error.clone(), self.purpose);
                }
            }
        }
    }
}

fn refund_unserved(decided: Result<Receipt, Denied>) {
    decided.iter().for_each(Receipt::refund_unserved);
}

/// Retries end after about this long, so that a client that is over its limit is told within 100 ms.
const BUDGET: Duration = Duration::from_millis(70);
const MIN_PAUSE: Duration = Duration::from_millis(3);

/// Times the retries of refused slots. A client's last request may have ended on another instance, whose release has not
/// reached Redis yet, so the first refusal can be wrong.
struct SlotRetry {
    start: Instant,
    /// When the next or the latest try is made.
    try_at: Instant,
    is_last: bool,
}

impl SlotRetry {
    fn new(now: Instant) -> Self {
        Self { start: now, try_at: now, is_last: false }
    }

    /// Plans another try, as the latest has been refused `now`.
    fn plan(&mut self, now: Instant) {
        let elapsed = now - self.start;
        let round_trip = now.saturating_duration_since(self.try_at);
        let spare = BUDGET.saturating_sub(elapsed + round_trip);
        let pause = (2 * elapsed).max(MIN_PAUSE).min(spare);
        (self.try_at, self.is_last) = (now + pause, pause + round_trip >= spare);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_try_comes_after_a_distant_release_and_is_answered_within_100_ms() {
        for round_trip in (0..=45).map(Duration::from_millis) {
            let start = Instant::now();
            let mut slot_retry = SlotRetry::new(start);
            let mut tries = 1;
            while !slot_retry.is_last {
                slot_retry.plan(slot_retry.try_at + round_trip);
                tries += 1;
            }
            let last = slot_retry.try_at - start;
            assert!(last >= Duration::from_millis(30), "{round_trip:?}");
            assert!(last + round_trip < Duration::from_millis(100) && tries <= 5, "{round_trip:?}");
        }
    }
}
