use std::{fmt, sync::Arc};

use super::{
    attempt::Attempt,
    decide::Begun,
    engine::Engine,
    health::Health,
    names::Names,
    outcome::{Allowed, Denied, Permit, Related, Reservation, Shadow, Usage},
    tasks::{self, Priority},
};
use crate::{
    algorithm::Reading,
    model::{Charge, Charges, Clock, FailurePolicy, Key, Limit, LocalArc, PerThread, StoreError},
    observe::{Outcome, Problems, Reason, metrics},
    store::{Operation, memory::MemoryStore, redis::RedisStore},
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
    pub(super) engines: Arc<PerThread<LocalArc<Engine>>>,
}

impl Limiter {
    /// This thread's handle on the engine. Every admission keeps a clone of it.
    #[inline]
    pub(super) fn engine(&self) -> &LocalArc<Engine> {
        self.engines.local()
    }

    /// Charges `key` one unit under `limit`.
    ///
    /// Under a leaky bucket, wait for [`Allowed::delay`] before doing the work.
    ///
    /// # Errors
    ///
    /// If the key is over its quota, or the store failed and the policy is closed. A request that
    /// is over its quota is charged nothing. One that timed out may have been charged once, except under a billing period.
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
        let charges = charges.into_iter().collect();
        async move {
            self.wake().await;
            let begun = self.attempt(charges).merged().decide(Related::default());
            begun.finish().await
        }
    }

    /// Takes one of `key`'s slots under a [concurrent](crate::Quota::concurrent) `limit`.
    ///
    /// # Errors
    ///
    /// As for [`check`](Self::check).
    pub async fn acquire(&self, limit: &Limit, key: &Key) -> Result<Permit, Denied> {
        self.check(limit, key).await.map(|allowed| allowed.permit())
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

    /// Charges what has already happened, even past the limit, and returns each counter's usage afterwards.
    ///
    /// Each charge is made by itself, and none is denied. It is queued as soon as this is called.
    ///
    /// ```
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::StoreError> {
    /// # let limiter = Limiter::in_memory();
    /// let tokens = Limit::new("tokens", Quota::per_day(1000));
    /// let usages = limiter.record([Charge::new(&tokens, &Key::id("acme")).cost(1200)]).await?;
    /// assert_eq!(usages[0].used(), 1200);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If Redis did not confirm a charge within the deadline. The limiter keeps the charge and sends it later, so
    /// record it again only if it has [an id](Charge::once). It is also an error if that id was used with other units.
    pub fn record<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<'_, I> {
        self.attempt(charges.into_iter().collect()).adjust(Operation::Force)
    }

    /// Gives back units that were charged recently, the latest first and down to zero, and returns each counter's
    /// usage afterwards. To give back one request's charge, use its [`Reservation`]. A billing period gets back
    /// overage first, then the credits that it has spent in that window, and then its limit.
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
        self.attempt(charges.into_iter().collect()).adjust(Operation::Refund { tag: Reading::LATEST })
    }

    /// The usage of `key` under `limit`. This charges nothing, and always asks the store.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn peek(&self, limit: &Limit, key: &Key) -> Result<Usage, StoreError> {
        self.wake().await;
        let attempt = self.attempt([Charge::new(limit, key)].into());
        attempt.peek(&attempt.charges[0]).await
    }

    /// Whether limits are being enforced, by what this instance has seen. It does no I/O.
    pub fn health(&self) -> Health {
        Health::of(self.engine())
    }

    /// Makes a write on every Redis primary, as a readiness probe needs. A [`peek`](Self::peek) would
    /// not do, because a replica and a full Redis still answer reads. In memory it always succeeds.
    ///
    /// # Errors
    ///
    /// If a primary did not take the write within the deadline.
    pub async fn ping(&self) -> Result<(), StoreError> {
        let Some(remote) = &self.engine().remote else { return Ok(()) };
        remote.store.ping().await.map_err(|failure| remote.report(failure))?;
        *self.engine().last_ping.lock() = Some(tokio::time::Instant::now());
        Ok(())
    }

    /// Frees the slots of requests that are about to be cut off.
    #[cfg(feature = "toml")]
    pub(crate) async fn abandon_slots(&self) {
        if let Some(holdings) = &self.engine().slots.holdings {
            holdings.abandon().await;
        }
    }

    /// Whether a request must call [`wake`](Self::wake) before it is decided.
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.engine().is_asleep()
    }

    pub(crate) async fn wake(&self) {
        self.engine().wake().await;
    }

    #[inline(always)]
    pub(crate) fn attempt(&self, charges: Charges) -> Attempt<'_> {
        Attempt::start(self.engine(), charges)
    }

    #[inline(always)]
    pub(crate) fn decide_one(&self, charge: Charge, related: Related) -> Begun {
        Attempt::decide_one(self.engine(), charge, related)
    }

    /// Has a shadow rule's `charges` decided on the side once they are known, unless there is too much background work.
    pub(crate) fn shadow(
        &self,
        limit: Limit,
        charges: impl Future<Output = Charges> + Send + 'static,
    ) -> Shadow {
        let Some(ticket) = self.engine().tasks.admit(Priority::Optional) else {
            metrics::decision(&limit, true, Outcome::Dropped);
            self.engine().problems.uncounted(
                Reason::ShadowDropped,
                format_args!("limit {:?}: too much background work waits for Redis", limit.name()),
            );
            return Shadow::undecided(limit);
        };
        let shadow = Shadow::undecided(limit);
        let limiter = self.clone();
        let own = shadow.clone();
        let decide = async move {
            if let Ok(receipt) = limiter.attempt(charges.await).decide_in_shadow().await {
                own.paid(receipt);
            }
            drop(ticket);
        };
        tasks::start(decide, || None);
        shadow
    }

    /// Runs `work` up to its first wait here, and the rest in the background.
    pub(crate) fn start(&self, work: impl Future<Output = ()> + Send + 'static) {
        tasks::start(work, || self.redis_store()?.runtime());
    }

    pub(crate) fn names(&self) -> &Names {
        &self.engine().names
    }

    pub(crate) fn problems(&self) -> &Problems {
        &self.engine().problems
    }

    pub(crate) fn redis_store(&self) -> Option<&RedisStore> {
        self.engine().remote.as_ref().map(|remote| &*remote.store)
    }

    /// The memory store, if that is where `limit` is counted.
    pub(crate) fn memory_for(&self, limit: &Limit) -> Option<&MemoryStore> {
        (self.engine().remote.is_none() || limit.is_per_instance()).then_some(&self.engine().memory)
    }

    pub(crate) fn default_policy(&self) -> FailurePolicy {
        self.engine().on_failure
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.engine().clock
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let store = if self.engine().remote.is_some() { "redis" } else { "memory" };
        f.debug_struct("Limiter").field("store", &store).finish_non_exhaustive()
    }
}
