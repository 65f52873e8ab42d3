//! Units that are paid for in Redis ahead of time, and spent here.
//!
//! A request never waits for a lease: if none covers it, it goes to Redis as any other does.

mod demand;
mod stock;
mod units;

use std::{sync::Arc, time::Duration};

use self::stock::{Order, SHARE, Stock, term};
pub(super) use self::units::Lease;
use super::{
    outbox::{self, Outbox, Priority, Ticket},
    remote::Remote,
    settle::settlement,
};
use crate::{
    algorithm::Reading,
    model::{Algorithm, Charge},
    store::{Answer, Operation, redis::Caller, table::Table},
};

const BYTES: usize = 8 << 20;

#[derive(Clone)]
pub(super) struct Leases {
    table: Arc<Table<Stock>>,
    remote: Arc<Remote>,
    outbox: Arc<Outbox>,
}

impl Leases {
    pub(super) fn new(remote: Arc<Remote>, outbox: Arc<Outbox>) -> Self {
        Self { table: Arc::new(Table::new(BYTES, &remote.clock)), remote, outbox }
    }

    /// Pays `charge` from a lease if one covers it, and orders the next lease when that is due.
    pub(super) fn spend(&self, charge: &Charge) -> Option<(Reading, Arc<Lease>)> {
        let quota = charge.quota();
        // A plan can bring a quota that the limit could not have been leased with.
        if matches!(quota.algorithm(), Algorithm::LeakyBucket | Algorithm::Concurrent)
            || quota.has_extras()
            || term(quota) < 4
        {
            return None;
        }
        let mut shard = self.table.lock(charge.counter);
        // The clock is read under the lock, so that a stock never sees the time go back.
        let now = self.now();
        let Some((spent, order)) =
            shard.update(charge.counter, |stock| (stock.spend(charge, now), stock.order(now)))
        else {
            shard.insert(charge.counter, Stock::new(quota, now));
            return None;
        };
        drop(shard);
        if let Some(order) = order
            && let Some(ticket) = self.outbox.admit(Priority::Optional)
        {
            outbox::start(self.clone().hold(charge.clone(), order, ticket), || self.remote.store.runtime());
        }
        spent
    }

    /// Drops what is held and what is on its way, because the counter that paid for it is being reset.
    pub(super) fn cancel(&self, charge: &Charge) {
        self.table.lock(charge.counter).update(charge.counter, Stock::cancel);
    }

    /// Buys one lease, holds it for its term, and gives back what is left.
    async fn hold(self, charge: Charge, order: Order, mut ticket: Ticket) {
        let lease = self.buy(&charge, &order).await;
        let now = self.now();
        {
            // A reset cancels under this lock too, so it cannot slip in between.
            let mut shard = self.table.lock(charge.counter);
            if order.is_cancelled() {
                return;
            }
            shard.update(charge.counter, |stock| stock.receive(lease.clone(), charge.quota(), now));
        }
        let Some(lease) = lease else { return };
        let time_left = lease.ends.saturating_sub(now).min(term(charge.quota()));
        ticket.wait_unless_flushing(Duration::from_millis(time_left)).await;
        let unspent = lease.close();
        if unspent > 0 {
            let refund = Operation::Refund { mark: lease.reading.mark };
            settlement::send(&self.remote, &self.outbox, refund, charge.cost(unspent));
        }
    }

    async fn buy(&self, charge: &Charge, order: &Order) -> Option<Arc<Lease>> {
        let remaining = match order.remaining {
            Some(remaining) => remaining,
            None => self.ask(Operation::Peek, charge).await?.readings.first()?.remaining,
        };
        let units = order.units.min(remaining / SHARE);
        if units < 2 * charge.cost.max(1) || order.is_cancelled() {
            return None;
        }
        // The term counts from before the charge, however long the answer takes.
        let starts = self.now();
        let answer = self.ask(Operation::Charge, &charge.clone().cost(units)).await?;
        let reading = *answer.readings.first().filter(|_| answer.admitted)?;
        let mut term = term(charge.quota());
        if charge.quota().algorithm() == Algorithm::FixedWindow {
            // It must end within the window, and Redis's clock and ours each round down to a millisecond.
            term = term.min(reading.reset.saturating_sub(1));
        }
        Some(Arc::new(Lease::new(units, Reading { taken: 0, ..reading }, starts, starts + term)))
    }

    async fn ask(&self, operation: Operation, charge: &Charge) -> Option<Answer> {
        let result = self.remote.run(operation, charge, Caller::Background).await;
        result.map_err(|failure| self.remote.report(failure)).ok()
    }

    fn now(&self) -> u64 {
        self.remote.clock.steady_ms()
    }
}
