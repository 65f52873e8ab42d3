use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    receipt::{Receipt, Shadow, SlotList, Which},
    usage::{DecidedBy, Usage},
};
use crate::{
    algorithm::Reading,
    limiter::{account::Account, engine::Engine, resolved::ResolvedCharge},
    model::{LocalArc, StoreError},
};

/// An admission. Cheap to clone. It holds any [slots](crate::Quota::concurrent) until the last clone is dropped.
///
/// [`RateLimitLayer`](crate::RateLimitLayer) puts one in the extensions of every request that it
/// lets through, so an axum handler can take an `Allowed` or an `Extension<Allowed>`. Under stacked layers it describes
/// the innermost, and only [`reservation`](Self::reservation) reaches the others.
///
/// To give a response its quota headers, return `(allowed, body)` in axum, or call [`add_to`](Self::add_to).
#[derive(Clone)]
pub struct Allowed(Arc<Admission>, Option<Arc<Held>>);

struct Admission {
    receipt: Receipt,
    related: Related,
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        self.receipt.close();
    }
}

/// All the slots of a request. They are apart from the admission, so that a reservation can outlive them.
#[allow(dead_code, reason = "they are only kept until this is dropped")]
struct Held {
    own: SlotList,
    shadows: Vec<Arc<Mutex<SlotList>>>,
    outer: Option<Arc<Held>>,
}

impl Held {
    /// Joins a request's `own` slots and those that it takes out of the `related` charges.
    #[inline]
    fn of(own: SlotList, related: &mut Related) -> Option<Arc<Self>> {
        let outer = related.outer.as_mut().and_then(|outer| outer.1.take());
        // A shadow rule's plan is not known yet, so it may come to hold slots.
        if own.is_empty() && related.shadows.is_empty() {
            return outer;
        }
        let shadows = related.shadows.iter_mut().filter_map(|shadow| shadow.slots.take()).collect();
        Some(Arc::new(Self { own, shadows, outer }))
    }
}

/// The charges beside a request's own that its handler can settle too.
#[derive(Default)]
pub(crate) struct Related {
    pub(crate) shadows: Vec<Shadow>,
    /// The admission of an enclosing layer.
    pub(crate) outer: Option<Allowed>,
}

impl Allowed {
    /// For a request that has paid one charge, and holds no slot for it. The admission is built in place, as each move
    /// would copy several hundred bytes.
    #[inline(always)]
    pub(crate) fn of_one(
        engine: LocalArc<Engine>,
        charge: ResolvedCharge,
        reading: Reading,
        account: Account,
        mut related: Related,
    ) -> Self {
        let held = Held::of(Vec::new(), &mut related);
        Self(
            Arc::new(Admission { receipt: Receipt::of_one(engine, charge, reading, account), related }),
            held,
        )
    }

    pub(crate) fn new(mut receipt: Receipt, mut related: Related) -> Self {
        let held = Held::of(std::mem::take(&mut receipt.slots), &mut related);
        Self(Arc::new(Admission { receipt, related }), held)
    }

    pub(super) fn without_slots(&self) -> Self {
        Self(self.0.clone(), None)
    }

    /// The limits that counted the request. Unlimited ones, and those that failed open, are left out.
    pub fn usages(&self) -> impl Iterator<Item = &Usage> + Clone {
        self.0.receipt.usages()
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
        self.0.receipt.decided_by()
    }

    /// The failure that made a limit fall back on its policy, if one did.
    pub fn store_error(&self) -> Option<&StoreError> {
        self.0.receipt.error.as_ref()
    }

    /// Whether a call went to Redis and got no answer, so that Redis may or may not have charged the request. A billing
    /// period is corrected once that is known. Any other limit is not charged again.
    pub fn is_in_doubt(&self) -> bool {
        self.0.receipt.is_in_doubt
    }

    /// Whether dropping the last clone may free slots.
    pub(crate) fn may_hold_slots(&self) -> bool {
        self.1.is_some()
    }

    /// Settles some limits, but none of an enclosing layer's.
    pub(crate) fn settle(&self, which: Which<'_>, cost: u64) {
        self.0.receipt.settle(which, cost);
        for shadow in &self.0.related.shadows {
            if which.has(&shadow.limit) {
                shadow.settle(cost);
            }
        }
    }

    /// The limits that have charged the request, and those in shadow that may.
    #[cfg(feature = "toml")]
    pub(crate) fn charged_limits(&self) -> impl Iterator<Item = &crate::Limit> {
        self.usages().map(Usage::limit).chain(self.0.related.shadows.iter().map(|shadow| &shadow.limit))
    }

    #[cfg(feature = "toml")]
    pub(crate) fn problems(&self) -> &crate::observe::Problems {
        &self.0.receipt.engine.problems
    }

    /// Takes a request that never reached the service off every billing period, in shadow or not.
    pub(crate) fn refund_unserved(&self) {
        self.0.receipt.refund_unserved();
        for shadow in &self.0.related.shadows {
            if shadow.limit.quota().is_billing_period() {
                shadow.settle(0);
            }
        }
    }

    /// Warns unless some limit has this `name`, whether or not it charged this request.
    pub(super) fn check_name(&self, name: &str) {
        let limits = || self.layers().flat_map(|layer| layer.receipt().limits());
        let is_known = limits().any(|limit| limit.name() == name)
            || self.layers().any(|layer| layer.receipt().engine.names.has(name));
        if !is_known {
            self.receipt().engine.names.warn_of_unknown(name, limits());
        }
    }

    pub(crate) fn receipt(&self) -> &Receipt {
        &self.0.receipt
    }

    /// This admission, and then those of the enclosing layers.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |allowed| allowed.0.related.outer.as_ref())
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

/// Holds slots for [requests in flight](crate::Quota::concurrent), until it and its clones are dropped.
///
/// ```
/// # use tower_weir::{Key, Limit, Limiter, Quota};
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
/// # let limiter = Limiter::in_memory();
/// let (exports, key) = (Limit::new("exports", Quota::concurrent(1)), Key::id("acme"));
///
/// let permit = limiter.acquire(&exports, &key).await?;
/// assert!(limiter.acquire(&exports, &key).await.is_err());
/// drop(permit);
/// assert!(limiter.acquire(&exports, &key).await.is_ok());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "the slot is free again as soon as the permit is dropped"]
pub struct Permit(Allowed);

impl Permit {
    /// The admission.
    pub fn allowed(&self) -> &Allowed {
        &self.0
    }
}

impl Allowed {
    /// Takes the request's slots along, into a WebSocket or a task that outlives the response.
    pub fn permit(&self) -> Permit {
        Permit(self.clone())
    }
}
