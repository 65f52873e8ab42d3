//! Decisions, without HTTP.
//!
//! A request's charges are written on a `tally`. The `engine` has them decided: by a `lease`, by
//! `recent` denials, in memory or in Redis, and by the failure `policy` where that fails. The tally
//! then becomes an [`Allowed`] or a [`Denied`].

mod allowed;
mod builder;
mod denied;
mod engine;
mod lease;
mod line;
mod outbox;
mod policy;
mod recent;
mod remote;
mod reservation;
mod settlement;
mod tally;
mod usage;

use std::{fmt, sync::Arc};

use self::engine::Engine;
pub use self::{
    allowed::Allowed,
    builder::LimiterBuilder,
    denied::Denied,
    reservation::Reservation,
    usage::{DecidedBy, Usage},
};
pub(crate) use self::{reservation::Shadow, tally::Tally};
use crate::{
    charge::Charge,
    clock::Clock,
    error::{ConfigError, StoreError},
    eventually::Eventually,
    key::Key,
    limit::Limit,
    store::{
        Operation,
        redis::{Caller, RedisConfig},
    },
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
    engine: Arc<Engine>,
}

impl Limiter {
    /// A limiter that shares its counters through Redis, with the default settings.
    ///
    /// # Errors
    ///
    /// If a URL or a certificate is malformed. A Redis that is down is no error.
    pub fn redis(redis: impl Into<RedisConfig>) -> Result<Self, ConfigError> {
        Self::builder().redis(redis)
    }

    /// A limiter that counts in this process, with the default settings.
    pub fn in_memory() -> Self {
        Self::builder().in_memory()
    }

    /// Starts a limiter with other settings than the defaults.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::default()
    }

    /// Charges `key` one unit under `limit`.
    ///
    /// Under a leaky bucket, wait for [`Allowed::delay`] before doing the work.
    ///
    /// # Errors
    ///
    /// If the key is over its quota, or the store failed and the policy is closed. A denied request
    /// is charged nothing.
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
        let mut tally = Tally::default();
        charges.into_iter().for_each(|charge| tally.merge(charge));
        async move { self.decide(tally).get().await }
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

    /// How `key` stands under `limit`. Charges nothing, and always asks the store.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn peek(&self, limit: &Limit, key: &Key) -> Result<Usage, StoreError> {
        self.engine.run(Operation::Peek, Charge::new(limit, key)).await
    }

    /// Forgets what `key` has used under `limit`, and lifts its block. Other instances that have
    /// just denied the key follow within 100 ms.
    ///
    /// # Errors
    ///
    /// If the store fails. No failure policy applies.
    pub async fn reset(&self, limit: &Limit, key: &Key) -> Result<(), StoreError> {
        self.engine.run(Operation::Reset, Charge::new(limit, key)).await.map(drop)
    }

    /// Waits until what is owed to Redis has reached it, or the deadline has passed. Call it before the
    /// process exits.
    ///
    /// That is the settlements and refunds that are still on their way, the charges of shadow rules, and
    /// the unspent part of every lease.
    pub async fn flush(&self) {
        if let Some(remote) = &self.engine.remote {
            self.engine.outbox.flush(remote.store.timeout()).await;
        }
    }

    /// The caller picks the error's type, which spares it a second boxed future.
    pub(crate) fn decide<E: From<Denied> + Send + 'static>(
        &self,
        mut tally: Tally,
    ) -> Eventually<Result<Allowed, E>> {
        let groups = self.engine.decide_locally(&mut tally.lines);
        let engine = self.engine.clone();
        if groups.is_empty() {
            return Eventually::Now(tally.conclude(engine).map_err(E::from));
        }
        let atomic = groups[0].len() == tally.lines.len();
        let decision = async move {
            let caller = if tally.is_shadow { Caller::Background } else { Caller::Request };
            engine.decide_remotely(&mut tally.lines, groups, caller).await;
            tally.conclude(engine).map_err(E::from)
        };
        // A client that hangs up between two steps must not leave half of its request charged.
        if atomic {
            return Eventually::later(decision);
        }
        let outbox = self.engine.outbox.clone();
        Eventually::later(async move { outbox.finish_if_dropped(decision).await })
    }

    /// Has a shadow rule's `tally` decided on the side, once it is known.
    pub(crate) fn shadow(&self, limit: Limit, tally: Eventually<Tally>) -> Shadow {
        let shadow = Shadow::new(limit);
        let Some(ticket) = self.engine.outbox.admit(outbox::Priority::Optional) else {
            shadow.limit.observe(true, crate::observe::Outcome::Dropped);
            return shadow;
        };
        let (limiter, result) = (self.clone(), shadow.clone());
        let work = async move {
            if let Ok(allowed) = limiter.decide::<Denied>(tally.get().await.in_shadow()).get().await {
                result.charged(allowed);
            }
            drop(ticket);
        };
        outbox::start(work, || None);
        shadow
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
