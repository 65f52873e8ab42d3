//! Units that are paid for in Redis ahead of time, and spent here.
//!
//! A request never waits for a lease: if none covers it, it goes to Redis as any other does.

mod block;
mod demand;

use std::{sync::Arc, time::Duration};

pub(super) use self::block::Block;
use self::demand::Demand;
use super::remote::Remote;
use crate::{
    algorithm::Reading,
    charge::Charge,
    clock::{Clock, Now},
    quota::{Algorithm, Quota},
    store::Operation,
    table::{Expiring, Table},
};

/// A block is at most this fraction of what Redis has left, so instances share the end of a quota.
const SHARE: u64 = 8;
const BYTES: usize = 8 << 20;

#[derive(Clone)]
pub(super) struct Leases {
    table: Arc<Table<Holding>>,
    remote: Arc<Remote>,
    clock: Clock,
}

/// What this instance holds of one counter.
struct Holding {
    /// The blocks are of this quota. A changed one starts afresh.
    quota: Quota,
    /// Oldest first.
    blocks: Vec<Arc<Block>>,
    demand: Demand,
    /// No block is fetched before this, as one is on its way or was just refused.
    next_fetch: u64,
}

impl Expiring for Holding {
    fn is_stale(&self, now: Now) -> bool {
        self.demand.is_over(now.steady) && self.blocks.iter().all(|block| block.ends <= now.steady)
    }
}

/// The longest that a lease lasts.
fn term(quota: Quota) -> u64 {
    (quota.period_ms() / 10).min(1000)
}

impl Leases {
    pub(super) fn new(remote: Arc<Remote>, clock: Clock) -> Self {
        Self { table: Arc::new(Table::new(BYTES, &clock)), remote, clock }
    }

    /// Pays `charge` from a block if one covers it, and fetches the next block when that is due.
    pub(super) fn spend(&self, charge: &Charge) -> Option<(Reading, Arc<Block>)> {
        let quota = charge.quota();
        // A plan can bring a quota that the limit could not have been leased with.
        if quota.algorithm() == Algorithm::LeakyBucket || term(quota) < 4 {
            return None;
        }
        let mut shard = self.table.lock(charge.counter);
        // Read under the lock, so that a holding never sees the time go back.
        let now = self.clock.steady_ms();
        let Some((spent, order)) = shard.update(charge.counter, |holding| holding.spend(charge, now)) else {
            shard.insert(charge.counter, Holding::new(quota, now));
            return None;
        };
        drop(shard);
        if let Some(order) = order
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.clone().hold(charge.clone(), order));
        }
        spent
    }

    /// Drops the blocks without a refund, because the counter that paid for them is being reset.
    pub(super) fn forget(&self, charge: &Charge) {
        self.table.lock(charge.counter).update(charge.counter, |holding| {
            for block in holding.blocks.drain(..) {
                block.close();
            }
        });
    }

    /// Fetches one block, holds it for its term, and gives back what is left.
    async fn hold(self, charge: Charge, order: Order) {
        let block = self.fetch(&charge, order).await;
        let (now, term) = (self.clock.steady_ms(), term(charge.quota()));
        self.table.lock(charge.counter).update(charge.counter, |holding| {
            let usable = block.clone().filter(|block| block.ends > now && holding.quota == charge.quota());
            holding.next_fetch = if usable.is_some() { now } else { now + term / 4 };
            holding.blocks.extend(usable);
        });
        let Some(block) = block else { return };
        tokio::time::sleep(Duration::from_millis(block.ends.saturating_sub(now).min(term))).await;
        let unspent = block.close();
        if unspent > 0 {
            self.remote.correct(Operation::Refund { mark: block.reading.mark }, charge.cost(unspent));
        }
    }

    async fn fetch(&self, charge: &Charge, order: Order) -> Option<Arc<Block>> {
        let remaining = match order.remaining {
            Some(remaining) => remaining,
            None => self.remote.run_one(Operation::Peek, charge).await.ok()?.readings.first()?.remaining,
        };
        let units = order.units.min(remaining / SHARE);
        if units < 2 * charge.cost.max(1) {
            return None;
        }
        // The term counts from before the charge, however long the answer takes.
        let asked = self.clock.steady_ms();
        let answer = self.remote.run_one(Operation::Charge, &charge.clone().cost(units)).await.ok()?;
        let reading = *answer.readings.first().filter(|_| answer.admitted)?;
        let mut term = term(charge.quota());
        if charge.quota().algorithm() == Algorithm::FixedWindow {
            // Redis's clock and ours each round down to a millisecond.
            term = term.min(reading.reset.saturating_sub(1));
        }
        Some(Arc::new(Block::new(units, reading, asked, asked + term)))
    }
}

/// A block to fetch.
struct Order {
    units: u64,
    /// What Redis had left after the latest block, if that is still held.
    remaining: Option<u64>,
}

type Spent = Option<(Reading, Arc<Block>)>;

impl Holding {
    fn new(quota: Quota, now: u64) -> Self {
        Self { quota, blocks: Vec::new(), demand: Demand::new(now, term(quota) / 4), next_fetch: 0 }
    }

    fn spend(&mut self, charge: &Charge, now: u64) -> (Spent, Option<Order>) {
        if self.quota != charge.quota() {
            *self = Self::new(charge.quota(), now);
        }
        self.blocks.retain(|block| block.is_open(now));
        self.demand.count(now, charge.cost);

        let paid = self.blocks.iter().find(|block| block.take(charge.cost)).cloned();
        let held: u64 = self.blocks.iter().map(|block| block.left()).sum();
        let latest = self.blocks.last().map(|block| block.reading.aged(now - block.starts));
        let spent = paid.zip(latest).map(|(block, latest)| {
            (Reading { remaining: latest.remaining + held, mark: block.reading.mark, ..latest }, block)
        });
        (spent, self.order(now, latest))
    }

    /// Orders half a term's demand, when less than half of that is left to last a quarter term.
    fn order(&mut self, now: u64, latest: Option<Reading>) -> Option<Order> {
        let (units, term) = (self.demand.if_busy()?.saturating_mul(2), term(self.quota));
        let remaining = latest.map(|reading| reading.remaining);
        let lasting = self.blocks.iter().filter(|block| block.ends > now + term / 4);
        let held: u64 = lasting.map(|block| block.left()).sum();
        // A block that its window's end cuts short has no successor to fetch before then.
        let cut_short = self
            .blocks
            .last()
            .is_some_and(|block| block.ends - block.starts < term && block.left() > units / 2);
        if now < self.next_fetch
            || cut_short
            || held > units.min(remaining.map_or(u64::MAX, |left| left / SHARE)) / 2
        {
            return None;
        }
        // Only a lost task leaves this standing.
        self.next_fetch = now + 1000;
        Some(Order { units, remaining })
    }
}
