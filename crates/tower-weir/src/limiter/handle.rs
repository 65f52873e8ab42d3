use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::try_join_all;

use super::{
    decide::{Begun, Decision, Purpose, lone},
    engine::Engine,
    health::Health,
    names::Names,
    outcome::{Allowed, Denied, Related, Reservation, Shadow, Usage},
};
use crate::{
    algorithm::Reading,
    model::{ChangeError, Charge, Charges, Clock, Key, Limit, StoreError, charge, quota},
    observe::Problems,
    store::Operation,
};

/// A cheap, cloneable handle on a store of counters.
///
/// Making one needs no runtime and waits for no connection. With Redis, it must be used inside a
/// tokio runtime that has I/O and time enabled.
///
/// ```
/// # use tower_weir::{Key, Limit, Limiter, Quota};
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
/// let limiter = Limiter::in_memory();
/// let mail = Limit::new("mail", Quota::per_hour(20));
///
/// let allowed = limiter.check(&mail, &Key::id("alice")).await?;
/// assert_eq!(allowed.remaining(), Some(19));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Limiter {
    pub(super) engine: Arc<Engine>,
}

impl Limiter {
    /// Charges `key` one unit under `limit`.
    ///
    /// Under a leaky bucket, wait for [`Allowed::delay`] before doing the work.
    ///
    /// # Errors
    ///
    /// If the key is over its quota, or the store failed and the policy is closed. A request that
    /// is over its quota is charged nothing. One that timed out may have been charged, once.
    pub async fn check(&self, limit: &Limit, key: &Key) -> Result<Allowed, Denied> {
        self.check_all([Charge::new(limit, key)]).await
    }

    /// Makes all the charges, or none. Charges on the same counter add up.
    ///
    /// ```
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
    /// # let limiter = Limiter::in_memory();
    /// let calls = Limit::new("calls", Quota::per_second(10));
    /// let rows = Limit::new("rows", Quota::per_day(1_000_000));
    /// let (user, tenant) = (Key::id("alice"), Key::id("acme"));
    ///
    /// limiter.check_all([Charge::new(&calls, &user), Charge::new(&rows, &tenant).cost(500)]).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub fn check_all<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Allowed, Denied>> + Send + use<'_, I> {
        let charges = self.merged(charges);
        async move { self.begin(charges, Related::default()).finish().await }
    }

    /// Charges an `estimate` now, to be [settled](Reservation::settle) when the real cost is known.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn reserve(&self, limit: &Limit, key: &Key, estimate: u64) -> Result<Reservation, Denied> {
        self.reserve_all([Charge::new(limit, key).cost(estimate)]).await
    }

    /// Reserves all the charges, or none.
    ///
    /// The reservation settles every one at the same cost. For limits that count different things,
    /// use [`check_all`](Self::check_all) and [`Allowed::reservation`].
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub fn reserve_all<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Reservation, Denied>> + Send + use<'_, I> {
        let check = self.check_all(charges);
        async move { check.await.map(Reservation::of_all) }
    }

    /// Charges what has already happened, even past the limit, and gives how each counter then stands.
    ///
    /// Each charge is made by itself, and none is denied. It is queued as soon as this is called.
    ///
    /// ```
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::StoreError> {
    /// # let limiter = Limiter::in_memory();
    /// let tokens = Limit::new("tokens", Quota::per_day(1000));
    /// let usages = limiter.record([Charge::new(&tokens, &Key::id("acme")).cost(1200)]).await?;
    /// assert!(usages[0].used() == 1200 && usages[0].crossed(0.8));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If Redis did not confirm a charge within the deadline. Do not record it again: one that was certainly not
    /// made is kept and sent later.
    pub fn record<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<'_, I> {
        self.adjust(Operation::Force, charges)
    }

    /// Gives back units that were charged lately, the latest first and down to zero, and gives how each counter then
    /// stands. To give back one request's charge, use its [`Reservation`].
    ///
    /// A leaky bucket and slots take nothing back, and a `sliding-counter` only what its current window holds.
    ///
    /// # Errors
    ///
    /// As for [`record`](Self::record).
    pub fn refund<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<'_, I> {
        self.adjust(Operation::Refund { mark: Reading::LATEST }, charges)
    }

    fn adjust<I: IntoIterator<Item = Charge>>(
        &self,
        operation: Operation,
        charges: I,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<'_, I> {
        try_join_all(Vec::from_iter(charges.into_iter().map(|charge| {
            let charge = self.engine.overridden(charge);
            let (account, settling) = self.engine.adjust(operation, &charge);
            async move { self.engine.settled(charge, &account, settling).await }
        })))
    }

    /// Denies `key` under `limit` for `time`, on every instance, whether or not it has a count. Of two blocks the
    /// longer wins, and [`reset`](Self::reset) lifts it.
    ///
    /// A block belongs to one counter, so it does not reach a plan that has another period or algorithm. It is set
    /// under the key's live override too.
    ///
    /// # Errors
    ///
    /// If `time` is not from 1 ms to 366 days, the limit is unlimited or [leased](Limit::leased), or the store fails.
    pub async fn block(&self, limit: &Limit, key: &Key, time: Duration) -> Result<(), ChangeError> {
        let charge = Charge::new(limit, key).cost(quota::whole_ms("block", time)?);
        let counters = Vec::from_iter(self.engine.both_counters(charge));
        counters.iter().try_for_each(|charge| charge.limit.check_can_block())?;
        try_join_all(counters.iter().map(|charge| self.engine.block(charge))).await?;
        Ok(())
    }

    /// How `key` stands under `limit`. Charges nothing, and always asks the store.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn peek(&self, limit: &Limit, key: &Key) -> Result<Usage, StoreError> {
        self.peek_at(Charge::new(limit, key)).await
    }

    /// Forgets what `key` has used under `limit`, and lifts its block. Other instances that have
    /// just denied the key follow within 100 ms.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn reset(&self, limit: &Limit, key: &Key) -> Result<(), StoreError> {
        self.reset_at(Charge::new(limit, key)).await
    }

    /// Whether limits are being enforced, by what this instance has seen. It does no I/O.
    pub fn health(&self) -> Health {
        Health::of(&self.engine)
    }

    /// Makes a write on every Redis primary, as a readiness probe needs. A [`peek`](Self::peek) would
    /// not do, because a replica and a full Redis still answer reads. In memory it always succeeds.
    ///
    /// # Errors
    ///
    /// If a primary did not take the write within the deadline.
    pub async fn ping(&self) -> Result<(), StoreError> {
        let Some(remote) = &self.engine.remote else { return Ok(()) };
        remote.store.ping().await.map_err(|failure| remote.report(failure))?;
        *self.engine.last_ping.lock() = Some(std::time::Instant::now());
        Ok(())
    }

    /// Waits until what is owed to Redis has reached it, or the deadline has passed. Call it before the
    /// process exits.
    ///
    /// That is the settlements and refunds that are still on their way, the charges of shadow rules, freed slots, and
    /// the unspent part of every lease.
    pub async fn flush(&self) {
        let Some(remote) = &self.engine.remote else { return };
        self.engine.outbox.flush(remote.store.timeout()).await;
        if let owed @ 1.. = self.engine.outbox.owed() {
            tracing::warn!(owed, "not everything that is owed to Redis has reached it");
        }
    }

    /// Starts to decide charges that each have a counter of their own.
    pub(crate) fn begin(&self, charges: Charges, related: Related) -> Begun {
        match charges.into_inner() {
            Ok([only]) => self.begin_one(only, related),
            Err(charges) => {
                let charges = charges.into_iter().map(|charge| self.engine.overridden(charge)).collect();
                Decision::begin(self.engine.clone(), charges, Purpose::Enforce).into_begun(related)
            }
        }
    }

    #[inline]
    pub(crate) fn begin_one(&self, charge: Charge, related: Related) -> Begun {
        lone::begin(&self.engine, self.engine.overridden(charge), related)
    }

    /// Has a shadow rule's `charge` decided on the side, once it is known.
    pub(crate) fn shadow(
        &self,
        limit: Limit,
        charge: impl Future<Output = Option<Charge>> + Send + 'static,
    ) -> Shadow {
        Shadow::start(&self.engine, limit, charge)
    }

    /// How the counter of a rule's `charge` stands.
    pub(crate) async fn peek_at(&self, mut charge: Charge) -> Result<Usage, StoreError> {
        match charge.lookup_error.take() {
            Some(error) => Err(error),
            None => self.engine.peek(self.engine.overridden(charge)).await,
        }
    }

    pub(crate) async fn reset_at(&self, mut charge: Charge) -> Result<(), StoreError> {
        if let Some(error) = charge.lookup_error.take() {
            return Err(error);
        }
        for charge in self.engine.both_counters(charge) {
            self.engine.reset(&charge).await?;
            self.engine.queues.wake(charge.counter);
        }
        Ok(())
    }

    /// One charge for each counter, once live overrides have been applied.
    pub(super) fn merged(&self, charges: impl IntoIterator<Item = Charge>) -> Charges {
        charge::merge(charges.into_iter().map(|charge| self.engine.overridden(charge)))
    }

    pub(crate) fn names(&self) -> &Names {
        &self.engine.names
    }

    pub(crate) fn problems(&self) -> &Problems {
        &self.engine.problems
    }

    #[cfg(feature = "toml")]
    pub(crate) fn redis_store(&self) -> Option<&crate::store::redis::RedisStore> {
        self.engine.remote.as_ref().map(|remote| &remote.store)
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.engine.clock
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let store = if self.engine.remote.is_some() { "redis" } else { "memory" };
        f.debug_struct("Limiter").field("store", &store).finish_non_exhaustive()
    }
}
