use std::sync::Arc;

use parking_lot::Mutex;

use super::allowed::Allowed;
use crate::limit::Limit;

/// A charge whose real cost is not known yet. Cheap to clone.
///
/// If it is dropped unsettled, the estimate stands.
///
/// ```
/// # use tower_weir::{Key, Limit, Limiter, Quota};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let limiter = Limiter::in_memory();
/// let (tokens, key) = (Limit::new("tokens", Quota::per_hour(1000)), Key::id("acme"));
///
/// let reservation = limiter.reserve(&tokens, &key, 800).await?;
/// reservation.settle(150);
/// assert_eq!(limiter.peek(&tokens, &key).await?.remaining(), 850);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Reservation {
    allowed: Allowed,
    /// The one limit that this covers, or `None` for all.
    limit: Option<Arc<str>>,
}

impl Reservation {
    pub(super) fn of_all(allowed: Allowed) -> Self {
        Self { allowed, limit: None }
    }

    pub(super) fn of_one(allowed: Allowed, limit: &str) -> Self {
        Self { allowed, limit: Some(limit.into()) }
    }

    /// The admission. Its [`reservation`](Allowed::reservation) settles one limit of several.
    pub fn allowed(&self) -> &Allowed {
        &self.allowed
    }

    /// Replaces the estimate with the real `cost`, under each limit that this covers. For each
    /// limit, the first call wins.
    ///
    /// What was not used goes back to the window that it was taken from, if that still counts; a
    /// leaky bucket returns nothing. An excess is charged now, even if it leaves the key in debt.
    ///
    /// This only queues the change, so it can be called from `Drop` or `poll_frame`. If Redis fails,
    /// the estimate stands.
    pub fn settle(&self, cost: u64) {
        let layers = std::iter::successors(Some(&self.allowed), |allowed| allowed.tally().outer.as_ref());
        layers.for_each(|allowed| allowed.settle(self.limit.as_deref(), cost));
    }

    /// Settles at a cost of 0.
    pub fn refund(&self) {
        self.settle(0);
    }
}

/// A shadow rule's charge. The request does not wait for it, so its settlement may come first.
#[derive(Clone)]
pub(crate) struct Shadow {
    pub(super) limit: Limit,
    halves: Arc<Mutex<(Option<Allowed>, Option<u64>)>>,
}

impl Shadow {
    pub(super) fn new(limit: Limit) -> Self {
        Self { limit, halves: Arc::default() }
    }

    pub(super) fn charged(&self, allowed: Allowed) {
        self.join(Some(allowed), None);
    }

    pub(super) fn settle(&self, cost: u64) {
        self.join(None, Some(cost));
    }

    fn join(&self, new_allowed: Option<Allowed>, new_cost: Option<u64>) {
        let (allowed, cost) = &mut *self.halves.lock();
        (*allowed, *cost) = (allowed.take().or(new_allowed), cost.or(new_cost));
        if let Some(cost) = *cost
            && let Some(allowed) = allowed.take()
        {
            allowed.settle(None, cost);
        }
    }
}
