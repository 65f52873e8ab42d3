//! Units that are paid for in Redis ahead of time, and spent here.
//!
//! A request never waits for a lease: if none covers it, it goes to Redis as any other does.

use std::{sync::Arc, time::Duration};

use super::{
    lease_stock::{LEASE_DIVISOR, Lease, Order, Stock, term},
    remote::Remote,
    tasks::{self, Priority, Tasks, Ticket},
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
    tasks: Arc<Tasks>,
}

impl Leases {
    pub(super) fn new(remote: Arc<Remote>, tasks: Arc<Tasks>) -> Self {
        Self { table: Arc::new(Table::new(BYTES, &remote.clock)), remote, tasks }
    }

    /// Pays `charge` from a lease if one covers it, and orders the next lease when that is due.
    pub(super) fn spend(&self, charge: &Charge) -> Option<(Reading, Arc<Lease>)> {
        let quota = charge.quota();
        // A customer's plan can bring an algorithm that leases do not support.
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
            && let Some(ticket) = self.tasks.admit(Priority::Optional)
        {
            tasks::start(self.clone().hold(charge.clone(), order, ticket), || self.remote.store.runtime());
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
            if !order.is_cancelled() {
                shard.update(charge.counter, |stock| stock.receive(lease.clone(), charge.quota(), now));
            } else if !charge.quota().is_billing_period() {
                return;
            }
        }
        let Some(lease) = lease else { return };
        let time_left = lease.ends.saturating_sub(now).min(term(charge.quota()));
        ticket.wait_unless_flushing(Duration::from_millis(time_left)).await;
        let unspent = lease.close();
        if unspent > 0 {
            let refund = Operation::Refund { tag: lease.reading.refund_tag };
            self.remote.adjust(refund, &charge.cost(unspent));
        }
    }

    async fn buy(&self, charge: &Charge, order: &Order) -> Option<Arc<Lease>> {
        let remaining = match order.remaining {
            Some(remaining) => remaining,
            None => self.ask(Operation::Peek, charge).await?.readings.first()?.remaining,
        };
        let units = order.units.min(remaining / LEASE_DIVISOR);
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
        Some(Arc::new(Lease::new(units, reading, starts, starts + term)))
    }

    async fn ask(&self, operation: Operation, charge: &Charge) -> Option<Answer> {
        let result = self.remote.run(operation, charge.clone().into(), Caller::Background).await;
        if let Err(failure) = &result {
            // No caller is served from a lease whose answer is lost, so a billing period gets it all back.
            self.remote.doubt(charge, 0, failure);
        }
        result.map_err(|failure| self.remote.report(failure)).ok()
    }

    fn now(&self) -> u64 {
        self.remote.clock.steady_ms()
    }
}
