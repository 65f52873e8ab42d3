//! The stores behind a limiter, and what is done to one counter outside a decision.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    account::{Account, CatchUp},
    activity::Publisher,
    lease::Leases,
    maintenance::Maintenance,
    names::Names,
    overrides::Overrides,
    plans::Plans,
    queues::WaitQueues,
    remote::{FirstTry, Remote, refund_of},
    seen_ids::SeenIds,
    slots::Slots,
    tasks::Tasks,
    threshold_watch::ThresholdWatch,
    thresholds::Announcer,
};
use crate::{
    algorithm::{Reading, Records},
    model::{Charge, Clock, FailurePolicy, Kind, Limit, MAX_UNITS, StoreError, StoreErrorKind, Window},
    observe::Problems,
    store::{Operation, memory::MemoryStore},
};

pub(crate) struct Engine {
    pub(super) memory: Arc<MemoryStore>,
    pub(super) remote: Option<Arc<Remote>>,
    pub(super) maintenance: Option<Maintenance>,
    pub(super) leases: Option<Leases>,
    pub(super) slots: Arc<Slots>,
    pub(super) tasks: Arc<Tasks>,
    pub(super) overrides: Option<Arc<Overrides>>,
    pub(super) queues: Arc<WaitQueues>,
    pub(super) max_waiters: usize,
    pub(super) on_failure: FailurePolicy,
    pub(super) instances: u64,
    /// What a lookup last gave each key, for when the next one fails.
    pub(super) plans: Plans,
    pub(super) seen_ids: SeenIds,
    pub(super) threshold_watch: Arc<ThresholdWatch>,
    /// This is `None` if the application has no hook for thresholds.
    pub(super) announcer: Option<Announcer>,
    /// This is `None` if nobody can see the activity.
    pub(super) activity: Option<Arc<Publisher>>,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
    pub(super) names: Names,
    /// When a ping last succeeded.
    pub(super) last_ping: Mutex<Option<Instant>>,
}

/// How far a settlement has come when it is handed over.
pub(crate) enum Settling {
    /// Nothing is on its way to a store: either that holds the right amount, or the backlog has the change.
    Unneeded,
    Done(Reading),
    Sent(FirstTry),
}

/// What an operator clears from a counter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clear {
    Block,
    /// The usage and the block. A billing period keeps its history for the invoice.
    Usage,
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    Everything,
}

impl Clear {
    fn operation(self, charge: &Charge) -> Operation {
        match self {
            Self::Block => Operation::Unblock,
            Self::Usage if charge.quota().is_billing_period() => Operation::Restart,
            // Requests in flight still hold their slots, so freeing those would let too many in.
            Self::Usage if charge.quota().is_concurrent() => Operation::Unblock,
            Self::Usage | Self::Everything => Operation::Reset,
        }
    }
}

impl Engine {
    /// Redis, if that is where `charge` is counted.
    pub(super) fn remote_for(&self, charge: &Charge) -> Option<&Arc<Remote>> {
        self.remote.as_ref().filter(|_| !charge.limit.is_per_instance())
    }

    /// For how many milliseconds an operator has blocked the charge's key under its limit's name.
    #[inline]
    pub(super) fn named_block(&self, charge: &Charge) -> u64 {
        self.overrides.as_ref().map_or(0, |overrides| overrides.blocked_for(charge))
    }

    pub(super) fn policy_of(&self, limit: &Limit) -> FailurePolicy {
        limit.failure_policy().unwrap_or(self.on_failure)
    }

    #[inline]
    pub(super) fn keep_maintaining(&self) {
        if let Some(maintenance) = &self.maintenance {
            maintenance.keep_running();
        }
        if let Some(announcer) = &self.announcer {
            announcer.keep_running();
        }
    }

    /// A request is about to be decided under this `charge`.
    #[inline]
    pub(super) fn note_request(&self, charge: &Charge) {
        if let Some(remote) = self.remote_for(charge) {
            remote.local_state.note_credits(charge);
        }
    }

    /// A `charge` that got this `reading` is final, so its key may have reached a threshold.
    #[inline]
    pub(super) fn note_final(&self, charge: &Charge, reading: &Reading, account: &Account) {
        match account {
            _ if charge.limit.thresholds().is_empty() => {}
            Account::Redis | Account::Lease(_) => self.threshold_watch.note_final(charge, reading),
            Account::Unconfirmed(unconfirmed) => {
                self.threshold_watch.note_final(charge, unconfirmed.reading().unwrap_or(reading))
            }
            Account::Memory if self.remote_for(charge).is_none() => {
                self.threshold_watch.note_usage(charge, &self.memory.run_one(Operation::Peek, charge).1);
            }
            // Usage from an outage is judged when it reaches Redis.
            Account::Memory | Account::InBacklog | Account::Unsent | Account::Local(_) => {}
        }
    }

    /// A request is refused. What a failure policy says of a quota is only an estimate, and reaches no threshold.
    #[inline]
    pub(super) fn note_refusal(&self, charge: &Charge, reading: &Reading, is_by_redis: bool) {
        if !charge.limit.thresholds().is_empty() && (is_by_redis || self.remote_for(charge).is_none()) {
            self.threshold_watch.note_refusal(charge, reading);
        }
    }

    /// Whether the instance has been idle, so that its overrides can be several seconds old.
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.local_state.traffic.is_asleep())
    }

    /// Waits for fresh overrides if the instance has been idle.
    #[inline]
    pub(crate) async fn wake(&self) {
        if let Some(remote) = self.remote.as_ref().filter(|_| self.is_asleep()) {
            self.keep_maintaining();
            Box::pin(remote.local_state.traffic.wake(remote.max_wake_time())).await;
        }
    }

    /// Corrects a charge that was `paid` to its real `cost`, without waiting.
    pub(super) fn settle(&self, paid: &Charge, reading: &Reading, account: &Account, cost: u64) -> Settling {
        let cost = cost.min(MAX_UNITS);
        if cost == paid.cost || paid.quota().is_concurrent() {
            return Settling::Unneeded;
        }
        let difference = cost.abs_diff(paid.cost);
        let is_refund = cost < paid.cost;
        if let (Account::Lease(lease), true) = (account, is_refund)
            && lease.put_back(difference)
        {
            return Settling::Unneeded;
        }
        let correct = |reading: &Reading| match is_refund {
            true => refund_of(paid, reading, difference),
            false => (Operation::Force, paid.clone().cost(difference).made(None)),
        };
        let (operation, correction) = correct(reading);
        let in_memory = |charge: &Charge| Settling::Done(self.memory.run_one(operation, charge).1);
        let Some(remote) = self.remote_for(paid) else { return in_memory(&correction) };
        self.keep_maintaining();
        let local_state = &remote.local_state;
        if is_refund {
            local_state.lift_breach(paid);
        }
        let units = cost as i64 - paid.cost as i64;
        match account {
            Account::Memory => in_memory(&correction),
            Account::Local(count) => {
                local_state.counts_in_memory(paid);
                count.catch_up.iter().for_each(|catch_up| self.catch_up_later(paid, catch_up, units));
                in_memory(&correction.under(count.limit.clone()))
            }
            Account::Redis | Account::Lease(_) => Settling::Sent(remote.adjust(operation, &correction)),
            // Redis may never have had these units, so sending the refund could take off another request's units.
            Account::Unsent if is_refund => {
                local_state.count_unsent(paid, units);
                Settling::Unneeded
            }
            Account::Unconfirmed(charge) if is_refund && charge.refund(local_state, difference) => {
                Settling::Unneeded
            }
            Account::InBacklog | Account::Unconfirmed(_) | Account::Unsent => {
                let in_redis =
                    if let Account::Unconfirmed(charge) = account { charge.reading() } else { None };
                let refund_tag = local_state.time_in_redis(paid, reading.refund_tag);
                let (operation, correction) =
                    correct(in_redis.unwrap_or(&Reading { refund_tag, ..*reading }));
                local_state.add_pending(operation, &correction);
                Settling::Unneeded
            }
        }
    }

    /// Queues `units` that the local policy has counted in memory. A refund has negative units.
    pub(super) fn catch_up_later(&self, charge: &Charge, catch_up: &CatchUp, units: i64) {
        let Some(remote) = self.remote.as_ref().filter(|_| units != 0) else { return };
        remote.local_state.traffic.start_writing();
        remote.local_state.catch_up_later(charge, catch_up, units);
        // Another request's lookup may have found the plan since this request's failed.
        if let Some(plan) = catch_up.awaits_plan.then(|| self.plans.recall(charge)).flatten() {
            remote.local_state.note_plan(charge, plan);
        }
    }

    /// Forces or refunds a charge that belongs to no admitted request, without waiting.
    pub(super) fn adjust(
        &self,
        operation: Operation,
        charge: &Charge,
    ) -> Result<(Account, Settling), StoreError> {
        let quota = charge.quota();
        let remote = self.remote_for(charge);
        let can_count = match quota.kind() {
            // A bucket that never drains has no way to store a level.
            Kind::Rate(algorithm) if algorithm.is_bucket() => quota.limit() > 0,
            Kind::Rate(_) => !quota.is_unlimited(),
            Kind::BillingPeriod { .. } => true,
            // Past usage holds no slot.
            Kind::Slots => false,
        };
        let settling = match remote {
            _ if charge.cost == 0 || !can_count => Settling::Unneeded,
            Some(remote) => Settling::Sent(remote.adjust(operation, charge)),
            None if self.seen_ids.is_repeat(operation, charge)? => Settling::Unneeded,
            None => {
                let reading = self.memory.run_one(operation, charge).1;
                self.note_final(charge, &reading, &Account::Memory);
                Settling::Done(reading)
            }
        };
        Ok((if remote.is_some() { Account::Redis } else { Account::Memory }, settling))
    }

    /// Blocks a counter for as many milliseconds as the charge's cost.
    pub(super) async fn block(&self, charge: &Charge) -> Result<(), StoreError> {
        let Some(remote) = self.remote_for(charge) else {
            self.memory.run_one(Operation::Block, charge);
            return Ok(());
        };
        remote.local_state.start_operators_block(charge, charge.cost);
        remote.request(Operation::Block, charge).await?;
        // The next poll would do this too, but a block that is lost before then would be taken for lifted.
        if let Some(primary) = remote.store.known_primary_for(&charge.key) {
            let _ = tokio::time::timeout(remote.store.timeout(), primary.raise_marker()).await;
        }
        Ok(())
    }

    /// Reads a counter once `settling` is done.
    pub(super) async fn settled(
        &self,
        charge: &Charge,
        account: &Account,
        settling: Settling,
    ) -> Result<Reading, StoreError> {
        let reading = match (settling, account, &self.remote) {
            (_, Account::InBacklog | Account::Unconfirmed(_), Some(remote)) => {
                remote.read_when_sent(charge).await?
            }
            (_, Account::Unsent, Some(_)) => {
                let problem = "the request was admitted without Redis, and its usage will not be sent there";
                return Err(StoreError::new(StoreErrorKind::Overloaded, problem));
            }
            (_, Account::Local(count), Some(remote)) if count.catch_up.is_some() => {
                let limit = count.catch_up.as_ref().map_or(&count.limit, |catch_up| &catch_up.limit);
                let in_redis = charge.clone().under(limit.clone());
                // While the plan is not known, neither is the counter.
                in_redis.check_counter()?;
                remote.read_when_sent(&in_redis).await?
            }
            (Settling::Done(reading), ..) => reading,
            (Settling::Sent(first_try), _, Some(remote)) => first_try.wait(remote.store.timeout()).await?,
            (_, Account::Local(count), _) => {
                self.memory.run_one(Operation::Peek, &charge.clone().under(count.limit.clone())).1
            }
            (_, Account::Memory, _) if !charge.quota().is_unlimited() => {
                self.memory.run_one(Operation::Peek, charge).1
            }
            _ => self.peek(charge).await?.0,
        };
        // The cost has been paid, so there is nothing to retry.
        Ok(Reading { retry: 0, ..reading })
    }

    /// Reads a counter, and returns where it was read.
    pub(super) async fn peek(&self, charge: &Charge) -> Result<(Reading, Account), StoreError> {
        if charge.quota().is_unlimited() {
            return Ok((Reading { remaining: u64::MAX, ..Reading::default() }, Account::Memory));
        }
        let Some(remote) = self.remote_for(charge) else {
            return Ok((self.memory.run_one(Operation::Peek, charge).1, Account::Memory));
        };
        Ok((remote.request(Operation::Peek, charge).await?.first(), Account::Redis))
    }

    /// A billing period's past, for a report on this `window`.
    pub(super) async fn records(&self, charge: &Charge, window: Window) -> Result<Records, StoreError> {
        let Some(remote) = self.remote_for(charge) else { return Ok(self.memory.records(charge)) };
        Ok(*remote.request(Operation::Report(window), charge).await?.records.unwrap_or_default())
    }

    /// The same charge on the counter that was blocked, if the limit has had another algorithm or period since.
    pub(super) async fn earlier_blocked_counter(&self, charge: &Charge) -> Option<Charge> {
        let quota = match self.remote_for(charge) {
            _ if !charge.limit.records_blocks() => None,
            // If Redis is unavailable, the caller's next call fails too.
            Some(remote) => remote.blocked_quota(charge).await.ok()?,
            None => self.memory.blocked_quota(charge),
        };
        let earlier = charge.clone().under(charge.limit.with_quota(quota?));
        (earlier.counter != charge.counter).then_some(earlier)
    }

    /// Has the local policy start afresh with a counter that is about to be cleared in Redis.
    pub(super) fn clear_local_state(&self, charge: &Charge, what: Clear) {
        if let Some(remote) = self.remote_for(charge) {
            remote.local_state.clear(charge, what.operation(charge));
        }
    }

    /// Clears a counter in its store. The caller has had the local policy start afresh already, and doing that again here
    /// would erase whatever has begun since.
    pub(super) async fn clear(&self, charge: &Charge, what: Clear) -> Result<(), StoreError> {
        let operation = what.operation(charge);
        match self.run_clearing(charge, operation).await {
            // A reset is also the way to get rid of a key that the script cannot read.
            Err(error) if what == Clear::Usage && error.kind() == StoreErrorKind::BadKey => {
                self.run_clearing(charge, Operation::Reset).await?;
            }
            result => result?,
        }
        // Erasing a key must not leave its name behind.
        let Some(remote) = self.remote_for(charge).filter(|_| what != Clear::Everything) else {
            return Ok(());
        };
        match remote.lifts.add(charge, operation != Operation::Unblock).await {
            // A reset must still work on a full Redis, as it is a way to free memory.
            Err(error) if error.kind() != StoreErrorKind::OutOfMemory => {
                self.problems.store_error(&error);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    async fn run_clearing(&self, charge: &Charge, operation: Operation) -> Result<(), StoreError> {
        if charge.quota().is_unlimited() {
            return Ok(());
        }
        let (Some(remote), Some(leases)) = (self.remote_for(charge), &self.leases) else {
            self.memory.run_one(operation, charge);
            return Ok(());
        };
        let cancel = || (operation != Operation::Unblock).then(|| leases.cancel(charge));
        cancel();
        let result = remote.request(operation, charge).await;
        // Another thread may have bought a lease just ahead of the reset.
        cancel();
        result.map(drop)
    }

    /// How many background tasks, slot holdings, adjustments, blocks and thresholds have not reached Redis yet.
    pub(super) fn pending(&self) -> usize {
        let holdings = self.slots.holdings.as_ref().map_or(0, |holdings| holdings.pending());
        self.tasks.pending()
            + self.threshold_watch.pending()
            + holdings
            + self.remote.as_ref().map_or(0, |remote| remote.local_state.pending())
    }
}
