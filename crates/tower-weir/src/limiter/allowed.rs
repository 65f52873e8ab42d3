use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    engine::Engine,
    reservation::Reservation,
    tally::Tally,
    usage::{DecidedBy, Usage},
};
use crate::{error::StoreError, limit::Limit};

/// An admission. Cheap to clone.
///
/// [`RateLimitLayer`](crate::RateLimitLayer) puts one in the extensions of every request that it
/// lets through, so an axum handler can take an `Extension<Allowed>`. Under stacked layers it describes
/// the innermost, and only [`reservation`](Self::reservation) reaches the others.
#[derive(Clone)]
pub struct Allowed(pub(super) Arc<(Tally, Arc<Engine>)>);

impl Allowed {
    /// The limits that counted the request. Unlimited ones, and those that failed open, are left out.
    pub fn usages(&self) -> impl Iterator<Item = &Usage> + Clone {
        self.tally().usages()
    }

    /// The least that any limit has left, or `None` if none counted the request.
    pub fn remaining(&self) -> Option<u64> {
        self.usages().map(Usage::remaining).min()
    }

    /// How long a leaky bucket holds the request back. The layer waits for this by itself.
    pub fn delay(&self) -> Duration {
        Duration::from_millis(self.usages().map(|usage| usage.reading.delay).max().unwrap_or(0))
    }

    /// The least exact of the things that decided the request's limits.
    pub fn decided_by(&self) -> DecidedBy {
        let all = self.tally().lines.iter().map(|line| line.usage.decided_by);
        all.max_by_key(|by| *by as u8).unwrap_or(DecidedBy::Local)
    }

    /// The failure that made a limit fall back on its policy, if one did.
    pub fn store_error(&self) -> Option<&StoreError> {
        self.tally().lines.iter().find_map(|line| line.error.as_ref())
    }

    /// What the limit named `limit` charged, to be settled once the real cost is known. It also
    /// finds shadow rules, and the limits of enclosing layers.
    ///
    /// If no such limit charged the request, because it was exempt, unlimited or let through by an
    /// outage, settling does nothing.
    pub fn reservation(&self, limit: &str) -> Reservation {
        Reservation::of_one(self.clone(), limit)
    }

    /// Settles the limit of this `name`, or all, but none of an enclosing layer's.
    pub(crate) fn settle(&self, name: Option<&str>, cost: u64) {
        let (tally, engine) = &*self.0;
        let covers = |limit: &Limit| name.is_none_or(|name| name == limit.name());
        for line in tally.lines.iter().filter(|line| covers(line.usage.limit())) {
            if !line.settled.swap(true, Relaxed) {
                engine.settle(line, cost);
            }
        }
        tally.shadows.iter().filter(|shadow| covers(&shadow.limit)).for_each(|shadow| shadow.settle(cost));
    }

    pub(super) fn tally(&self) -> &Tally {
        &self.0.0
    }
}

impl fmt::Debug for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allowed")
            .field("usages", &self.usages().collect::<Vec<_>>())
            .field("decided_by", &self.decided_by())
            .field("store_error", &self.store_error())
            .finish()
    }
}
