//! The stores behind a limiter, and what is done to one counter outside a decision.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{
    account::Account,
    lease::Leases,
    names::Names,
    overrides::Overrides,
    queues::WaitQueues,
    remote::Remote,
    settle::{Outbox, Settling, settlement},
    slots::Slots,
};
use crate::{
    algorithm::Reading,
    model::{Charge, Clock, FailurePolicy, Limit, MAX_UNITS, StoreError},
    observe::Problems,
    store::{Operation, memory::MemoryStore, redis::Caller},
};

pub(crate) struct Engine {
    pub(super) memory: Arc<MemoryStore>,
    pub(super) remote: Option<Arc<Remote>>,
    pub(super) leases: Option<Leases>,
    pub(super) slots: Arc<Slots>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) overrides: Option<Arc<Overrides>>,
    pub(super) queues: Arc<WaitQueues>,
    pub(super) max_waiters: usize,
    pub(super) on_failure: FailurePolicy,
    pub(super) instances: u64,
    pub(super) clock: Clock,
    pub(super) problems: Arc<Problems>,
    pub(super) names: Names,
    /// When a ping last succeeded.
    pub(super) last_ping: Mutex<Option<Instant>>,
}

impl Engine {
    /// Redis, if that is where `charge` is counted.
    pub(super) fn remote_for(&self, charge: &Charge) -> Option<&Arc<Remote>> {
        self.remote.as_ref().filter(|_| !charge.limit.is_per_instance())
    }

    pub(super) fn policy_of(&self, limit: &Limit) -> FailurePolicy {
        limit.failure_policy().unwrap_or(self.on_failure)
    }

    /// Corrects a charge that was `paid` to its real `cost`, without waiting.
    pub(super) fn settle(&self, paid: &Charge, reading: &Reading, account: &Account, cost: u64) -> Settling {
        let cost = cost.min(MAX_UNITS);
        if cost == paid.cost || paid.quota().is_concurrent() {
            return Settling::Unneeded;
        }
        let difference = cost.abs_diff(paid.cost);
        let operation =
            if cost > paid.cost { Operation::Force } else { Operation::Refund { mark: reading.mark } };
        if let (Account::Lease(lease), Operation::Refund { .. }) = (account, operation)
            && lease.put_back(difference)
        {
            return Settling::Unneeded;
        }
        let correction = paid.clone().cost(difference);
        match (account, &self.remote) {
            (Account::Redis | Account::Lease(_), Some(remote)) => {
                settlement::send(remote, &self.outbox, operation, correction)
            }
            _ => Settling::Done(self.memory.run_one(operation, &correction).1),
        }
    }

    /// Forces or refunds a charge that no admission stands behind, without waiting.
    pub(super) fn adjust(&self, operation: Operation, charge: &Charge) -> (Account, Settling) {
        let (quota, remote) = (charge.quota(), self.remote_for(charge));
        // What has happened holds no slot, and a bucket that never drains has no way to store a level.
        let cannot_count = quota.is_concurrent() || quota.algorithm().is_bucket() && quota.limit() == 0;
        let settling = match remote {
            _ if charge.cost == 0 || quota.is_unlimited() || cannot_count => Settling::Unneeded,
            Some(remote) => settlement::send(remote, &self.outbox, operation, charge.clone()),
            None => Settling::Done(self.memory.run_one(operation, charge).1),
        };
        (if remote.is_some() { Account::Redis } else { Account::Memory }, settling)
    }

    /// Blocks a counter for as many milliseconds as the charge's cost.
    pub(super) async fn block(&self, charge: &Charge) -> Result<(), StoreError> {
        // For a shared limit, this keeps the block for the local policy, should Redis fail.
        self.memory.run_one(Operation::Block, charge);
        let Some(remote) = self.remote_for(charge) else { return Ok(()) };
        let result = remote.run(Operation::Block, charge, Caller::Request).await;
        result.map(drop).map_err(|failure| remote.report(failure))
    }

    /// How a counter stands once `settling` is done.
    pub(super) async fn settled(
        &self,
        charge: &Charge,
        account: &Account,
        settling: Settling,
    ) -> Result<Reading, StoreError> {
        let reading = match (settling, account, &self.remote) {
            (Settling::Done(reading), ..) => reading,
            (Settling::Sent(first_try), _, Some(remote)) => first_try.wait(remote.store.timeout()).await?,
            (_, Account::Memory, _) if !charge.quota().is_unlimited() => {
                self.memory.run_one(Operation::Peek, charge).1
            }
            _ => self.peek(charge).await?.0,
        };
        // The cost has been paid, so there is nothing to retry.
        Ok(Reading { retry: 0, ..reading })
    }

    /// How a counter stands, and where that was read.
    pub(super) async fn peek(&self, charge: &Charge) -> Result<(Reading, Account), StoreError> {
        if charge.quota().is_unlimited() {
            return Ok((Reading { remaining: u64::MAX, ..Reading::default() }, Account::Memory));
        }
        let Some(remote) = self.remote_for(charge) else {
            return Ok((self.memory.run_one(Operation::Peek, charge).1, Account::Memory));
        };
        let result = remote.run(Operation::Peek, charge, Caller::Request).await;
        Ok((result.map_err(|failure| remote.report(failure))?.first(), Account::Redis))
    }

    pub(super) async fn reset(&self, charge: &Charge) -> Result<(), StoreError> {
        if charge.quota().is_unlimited() {
            return Ok(());
        }
        // For a shared limit, this clears what the local policy has counted.
        self.memory.run_one(Operation::Reset, charge);
        let (Some(remote), Some(leases)) = (self.remote_for(charge), &self.leases) else { return Ok(()) };
        leases.cancel(charge);
        let result = remote.run(Operation::Reset, charge, Caller::Request).await;
        // Another thread may have bought a lease just ahead of the reset.
        leases.cancel(charge);
        result.map(drop).map_err(|failure| remote.report(failure))
    }
}
