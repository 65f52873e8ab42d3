//! A reservation that grows in mid-stream.

use std::time::Duration;

use super::{
    attempt::Attempt,
    outcome::{Denied, Receipt, Reservation, Usage, Which},
};

impl Reservation {
    /// Reserves so many more `units` under each limit that this covers, all or none, and returns each limit's usage
    /// afterwards. The cost that is [settled](Self::settle) later replaces the estimate and all its extensions. After
    /// that, an extension is a charge of its own. Every extension is made under the quota that is in force now, which a live override may
    /// have changed.
    ///
    /// ```
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// # let limiter = Limiter::in_memory();
    /// let (tokens, key) = (Limit::new("tokens", Quota::per_hour(500)), Key::id("acme"));
    ///
    /// let reservation = limiter.reserve(&tokens, &key, 200).await?;
    /// reservation.extend(200).await?;
    /// assert!(reservation.extend(200).await.is_err());
    /// reservation.settle(350);
    /// assert_eq!(limiter.peek(&tokens, &key).await?.used(), 350);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Limiter::check`](crate::Limiter::check). What was reserved before stays.
    pub async fn extend(&self, units: u64) -> Result<Vec<Usage>, Denied> {
        let reservation = self.clone();
        let unsettled = self.unsettled_flags();
        let extend = async move {
            let mut receipts: Vec<Receipt> = Vec::new();
            for (engine, charges) in reservation.extension_charges(units) {
                engine.wake().await;
                let decided = Attempt::start(&engine, charges).merged().decide_alone().await;
                let receipt =
                    decided.inspect_err(|_| receipts.iter().for_each(|paid| paid.settle(Which::All, 0)))?;
                receipts.push(receipt);
            }
            let usages = Vec::from_iter(receipts.iter().flat_map(Receipt::usages).cloned());
            reservation.attach_extensions(receipts, unsettled);
            Ok(usages)
        };
        // If the caller goes, what Redis has charged must still join the reservation, or it would be paid twice.
        let usages: Vec<Usage> =
            self.allowed().receipt().engine.tasks.clone().finish_if_dropped(extend, drop).await?;
        if let Some(delay @ 1..) = usages.iter().map(|usage| usage.reading.delay).max() {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        Ok(usages)
    }
}
