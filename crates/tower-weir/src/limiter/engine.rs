//! Has each limit of a request decided where it is counted, all or none.
//!
//! Limits that cannot share one atomic step are charged group by group, and given back if a later
//! group denies: briefly stricter, never looser. Buckets take back less than they were charged, so
//! they go last.

use std::sync::Arc;

use futures_util::future::join_all;
use smallvec::{SmallVec, smallvec};
use tokio::time::Instant;

use super::{
    lease::Leases,
    line::{self, Account, Group, Line, Stage},
    outbox::Outbox,
    policy::Policy,
    remote::Remote,
    settlement,
    usage::{DecidedBy, Usage},
};
use crate::{
    algorithm::Reading,
    charge::{Charge, MAX_UNITS},
    clock::Clock,
    error::StoreError,
    limit::Scope,
    quota::Algorithm,
    store::{
        Operation,
        memory::MemoryStore,
        redis::{Caller, Failure},
    },
};

/// More limits than this in one script would hold Redis up.
const MAX_GROUP: usize = 128;

pub(super) type Groups = SmallVec<[Group; 1]>;

/// Aligned away from its reference count, which every request on every core changes.
#[repr(align(64))]
pub(super) struct Engine {
    pub(super) memory: MemoryStore,
    pub(super) remote: Option<Arc<Remote>>,
    pub(super) leases: Option<Leases>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) policy: Policy,
    pub(super) clock: Clock,
}

impl Engine {
    /// Decides all that needs no waiting, and gives the groups that are left for Redis.
    pub(super) fn decide_locally(&self, lines: &mut [Line]) -> Groups {
        let (mut in_memory, mut groups) = (Group::new(), Groups::new());
        for place in 0..lines.len() {
            let line = &mut lines[place];
            match self.remote_for(line.charge()) {
                _ if !matches!(line.stage, Stage::Waiting) => {}
                None => in_memory.push(place),
                Some(_) if self.spend_lease(line) => {}
                Some(remote) => join_group(&mut groups, lines, place, remote),
            }
        }
        if let Some(remote) = &self.remote {
            for group in &groups {
                if let Some(answer) = remote.recent.recall(line::charges(lines, group)) {
                    line::record(lines, group, &answer, &Account::Redis);
                }
            }
        }
        self.policy.apply(lines, &self.memory);
        if !in_memory.is_empty() && !line::refused(lines) {
            self.charge_memory(lines, &in_memory, !groups.is_empty());
        }
        if line::refused(lines) { Groups::new() } else { groups }
    }

    pub(super) async fn decide_remotely(&self, lines: &mut [Line], mut groups: Groups, caller: Caller) {
        let Some(remote) = &self.remote else { return };
        let deadline = remote.store.deadline();
        while !groups.is_empty() && !line::refused(lines) {
            groups.sort_by(|a, b| loss(lines, a).total_cmp(&loss(lines, b)));
            let together = groups.iter().take_while(|group| loss(lines, group) == 0.0).count().max(1);
            let mut later = groups.drain(together..).collect();
            charge_redis(remote, lines, &groups, deadline, caller, &mut later).await;
            self.policy.apply(lines, &self.memory);
            groups = later;
        }
        // Per-instance leaky buckets, which were only tested before.
        let waiting: Group =
            (0..lines.len()).filter(|&place| matches!(lines[place].stage, Stage::Waiting)).collect();
        if !waiting.is_empty() && !line::refused(lines) {
            self.charge_memory(lines, &waiting, false);
        }
    }

    /// Undoes a line's charge, because another limit denied the request.
    pub(super) fn give_back(&self, line: &mut Line) {
        if let Stage::Paid(_) = line.stage {
            self.settle(line, 0);
            line.usage.reading.remaining += line.charge().cost;
            line.stage = Stage::Read;
        }
    }

    /// Corrects a line's charge to `cost`, without waiting.
    pub(super) fn settle(&self, line: &Line, cost: u64) {
        let Stage::Paid(account) = &line.stage else { return };
        let (paid, cost) = (line.charge().cost, cost.min(MAX_UNITS));
        let operation = match account {
            _ if cost == paid => return,
            _ if cost > paid => Operation::Force,
            Account::Lease(block) if block.put_back(paid - cost) => return,
            _ => Operation::Refund { mark: line.usage.reading.mark },
        };
        let difference = line.charge().clone().cost(cost.abs_diff(paid));
        match (account, &self.remote) {
            (Account::Redis | Account::Lease(_), Some(remote)) => {
                settlement::send(remote, &self.outbox, operation, difference)
            }
            _ => drop(self.memory.run(operation, [&difference].into_iter())),
        }
    }

    /// Peeks at or resets one counter.
    pub(super) async fn run(&self, operation: Operation, charge: Charge) -> Result<Usage, StoreError> {
        if charge.quota().is_unlimited() {
            let reading = Reading { remaining: u64::MAX, ..Reading::default() };
            return Ok(Usage { charge, reading, decided_by: DecidedBy::Local });
        }
        // A reset also clears what the local policy has counted.
        let local = self.memory.run(operation, [&charge].into_iter());
        let (answer, decided_by) = match self.remote_for(&charge) {
            None => (local, DecidedBy::Local),
            Some(remote) => {
                if let (Operation::Reset, Some(leases)) = (operation, &self.leases) {
                    leases.cancel(&charge);
                }
                let result = remote.run(operation, &charge, Caller::Request).await;
                (result.map_err(|failure| remote.report(failure))?, DecidedBy::Redis)
            }
        };
        Ok(Usage { charge, reading: answer.readings.first().copied().unwrap_or_default(), decided_by })
    }

    fn remote_for(&self, charge: &Charge) -> Option<&Remote> {
        self.remote.as_deref().filter(|_| charge.limit.scope() != Scope::Instance)
    }

    fn spend_lease(&self, line: &mut Line) -> bool {
        let leases = self.leases.as_ref().filter(|_| line.charge().limit.scope() == Scope::Leased);
        let spent = leases.and_then(|leases| leases.spend(line.charge()));
        spent.map(|(reading, block)| line.record(reading, Account::Lease(block), true)).is_some()
    }

    fn charge_memory(&self, lines: &mut [Line], group: &[usize], redis_follows: bool) {
        let (mut now, mut later) = (Group::from(group), Group::new());
        if redis_follows {
            (later, now) = group.iter().copied().partition(|&place| loss(lines, &[place]).is_infinite());
        }
        if !later.is_empty()
            && !self
                .memory
                .run(Operation::Peek, line::charges(lines, &later))
                .readings
                .iter()
                .all(Reading::fits)
        {
            now.append(&mut later);
        }
        let answer = self.memory.run(Operation::Charge, line::charges(lines, &now));
        line::record(lines, &now, &answer, &Account::Memory);
    }
}

fn join_group(groups: &mut Groups, lines: &[Line], place: usize, remote: &Remote) {
    let slot = |place: usize| remote.store.is_sharded().then_some(&lines[place].charge().key);
    match groups.iter_mut().rfind(|group| group.len() < MAX_GROUP && slot(group[0]) == slot(place)) {
        Some(group) => group.push(place),
        None => groups.push(smallvec![place]),
    }
}

/// How much of a group's charge can no longer be given back after each millisecond.
fn loss(lines: &[Line], group: &[usize]) -> f64 {
    let loss = |charge: &Charge| match (charge.quota(), charge.quota().algorithm()) {
        (_, Algorithm::LeakyBucket) => f64::INFINITY,
        (quota, Algorithm::TokenBucket) => {
            quota.limit() as f64 / quota.period_ms() as f64 / charge.cost.max(1) as f64
        }
        _ => 0.0,
    };
    line::charges(lines, group).map(loss).fold(0.0, f64::max)
}

/// Charges `groups` side by side. A group that Redis cannot take whole goes to `again`, in pieces.
async fn charge_redis(
    remote: &Remote,
    lines: &mut [Line],
    groups: &[Group],
    deadline: Instant,
    caller: Caller,
    again: &mut Groups,
) {
    let results: SmallVec<[_; 1]> = match groups {
        [only] => smallvec![remote.charge(line::charges(lines, only), deadline, caller).await],
        _ => {
            join_all(groups.iter().map(|group| remote.charge(line::charges(lines, group), deadline, caller)))
                .await
                .into()
        }
    };
    for (group, result) in groups.iter().zip(results) {
        match result {
            Ok(answer) => line::record(lines, group, &answer, &Account::Redis),
            Err(Failure::Split) if group.len() > 1 => {
                again.extend(group.iter().map(|&place| smallvec![place]))
            }
            Err(failure) => {
                let error = remote.report(failure);
                group.iter().for_each(|&place| lines[place].fail(error.clone()));
            }
        }
    }
}
