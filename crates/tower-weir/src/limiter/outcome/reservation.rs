use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{
    allowed::Allowed,
    receipt::{Payment, Receipt, Which},
    usage::Usage,
};
use crate::{
    limiter::engine::Engine,
    model::{Charges, LocalArc, StoreError},
};

/// A charge whose real cost is not known yet. Cheap to clone.
///
/// If it is dropped unsettled, the estimate stays charged.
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
    /// The names of the limits that this covers, or `None` for all.
    limits: Option<Arc<[String]>>,
}

impl Allowed {
    /// What the limit named `limit` charged, to be settled once the real cost is known. It also
    /// finds shadow rules, and the limits of enclosing layers. It holds none of the request's slots.
    ///
    /// If no such limit charged the request, because it was exempt, unlimited or let through by the
    /// open policy, settling does nothing. A name that no limit has gets a warning in the log.
    pub fn reservation(&self, limit: &str) -> Reservation {
        self.reservations([limit])
    }

    /// One reservation for several `limits` that count the same thing, such as an organisation's tokens and its user's. It
    /// [extends](Reservation::extend) all of them or none, and settles each at the same cost.
    pub fn reservations(&self, limits: impl IntoIterator<Item: AsRef<str>>) -> Reservation {
        let limits: Arc<[String]> = limits.into_iter().map(|name| name.as_ref().to_owned()).collect();
        limits.iter().for_each(|name| self.check_name(name));
        Reservation { allowed: self.without_slots(), limits: Some(limits) }
    }
}

impl Reservation {
    pub(crate) fn of_all(allowed: Allowed) -> Self {
        Self { allowed, limits: None }
    }

    /// The admission. Its [`reservation`](Allowed::reservation) settles one limit of several.
    pub fn allowed(&self) -> &Allowed {
        &self.allowed
    }

    /// Replaces the estimate with the real `cost`, under each limit that this covers. For each
    /// limit, the first call wins.
    ///
    /// What was not used goes back to the window that it was taken from, if that still counts. A billing period gets back
    /// overage first, then credits, and then its limit. A leaky bucket returns nothing. An excess is charged now, even if it leaves the key in debt.
    ///
    /// This only queues the change, so it can be called from `Drop` or `poll_frame`. If Redis is unavailable, the
    /// change is kept and sent when it is back. Call [`flush`](crate::Limiter::flush) before the process exits.
    pub fn settle(&self, cost: u64) {
        for layer in self.allowed.layers() {
            layer.settle(self.which(), cost);
        }
    }

    /// [Settles](Self::settle), waits until the store has the change, and returns each limit's usage afterwards.
    /// Shadow rules are settled too, but are neither waited for nor listed.
    ///
    /// # Errors
    ///
    /// If Redis did not confirm the change within the deadline. For a reservation from an outage, that includes the
    /// estimate itself. Do not settle again, as the limiter keeps the change and sends it later.
    pub async fn settle_and_wait(&self, cost: u64) -> Result<Vec<Usage>, StoreError> {
        let layers = self.allowed.layers();
        let settling =
            Vec::from_iter(layers.flat_map(|layer| layer.receipt().settle_and_watch(self.which(), cost)));
        // Only the shadow rules are left for this.
        self.settle(cost);
        try_join_all(settling).await
    }

    /// For each layer, the charges that would reserve so many more `units`. Slots are not reserved.
    pub(in crate::limiter) fn extension_charges(&self, units: u64) -> Vec<(LocalArc<Engine>, Charges)> {
        let again = |payment: &Payment| payment.usage.charge.request_for(units);
        let charges = |layer| self.rates(layer).map(again).collect();
        self.allowed.layers().map(|layer| (layer.receipt().engine.clone(), charges(layer))).collect()
    }

    /// For each charge of [`extension_charges`](Self::extension_charges), whether the real cost is still to come.
    pub(in crate::limiter) fn unsettled_flags(&self) -> Vec<bool> {
        self.allowed
            .layers()
            .flat_map(|layer| self.rates(layer))
            .map(|payment| !payment.is_settled())
            .collect()
    }

    /// Takes in each layer's receipt for those charges. Where the reservation was already settled, they stand by themselves.
    pub(in crate::limiter) fn attach_extensions(&self, receipts: Vec<Receipt>, unsettled: Vec<bool>) {
        let mut unsettled = unsettled.into_iter();
        for (layer, receipt) in self.allowed.layers().zip(receipts) {
            let mut paid = Vec::from_iter(receipt.into_payments());
            for (payment, is_unsettled) in self.rates(layer).zip(&mut unsettled) {
                let is_same = |more: &Payment| {
                    (more.usage.limit().name(), more.usage.key())
                        == (payment.usage.limit().name(), payment.usage.key())
                };
                if let Some(place) = paid.iter().position(is_same).filter(|_| is_unsettled) {
                    payment.extend(&layer.receipt().engine, paid.remove(place));
                }
            }
            paid.iter().for_each(|payment| payment.close(&layer.receipt().engine));
        }
    }

    fn which(&self) -> Which<'_> {
        self.limits.as_deref().map_or(Which::All, Which::Several)
    }

    fn rates<'a>(&'a self, layer: &'a Allowed) -> impl Iterator<Item = &'a Payment> {
        layer.receipt().named(self.which()).filter(|payment| !payment.usage.charge.quota().is_concurrent())
    }

    /// Settles at a cost of 0.
    pub fn refund(&self) {
        self.settle(0);
    }
}
