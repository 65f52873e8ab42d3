//! Where the time comes from.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

/// The year 6429. Stored times have six bytes, and waits are added to them.
const LATEST_MS: u64 = 1 << 47;

/// The clock that a [`Limiter`](crate::Limiter) counts by.
///
/// The default is the store's own: `TIME` in Redis, so that the instances' clocks do not matter,
/// and the system's in memory.
#[derive(Clone, Debug, Default)]
pub struct Clock(Source);

#[derive(Clone, Debug, Default)]
enum Source {
    #[default]
    Store,
    System,
    Manual(ManualClock),
}

impl Clock {
    /// This machine's clock, for Redis hosts that refuse `TIME` in scripts.
    ///
    /// Keep the instances' clocks in step: one that runs ahead frees quota early by as much.
    pub fn system() -> Self {
        Self(Source::System)
    }

    /// Milliseconds since the epoch, as this process sees them.
    pub(crate) fn now_ms(&self) -> u64 {
        self.manual_ms().unwrap_or_else(|| {
            let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            to_ms(since_epoch)
        })
    }

    /// The time to give Redis, or `None` if it reads its own.
    pub(crate) fn supplied_ms(&self) -> Option<u64> {
        (!matches!(self.0, Source::Store)).then(|| self.now_ms())
    }

    pub(crate) fn manual_ms(&self) -> Option<u64> {
        match &self.0 {
            Source::Manual(clock) => Some(clock.0.load(Relaxed)),
            Source::Store | Source::System => None,
        }
    }

    /// Milliseconds from an arbitrary start, for ageing what is kept locally.
    pub(crate) fn ticks_ms(&self) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        self.manual_ms().unwrap_or_else(|| to_ms(START.elapsed()))
    }
}

/// A clock that moves only when told to, for tests. It works with both stores, and clones share
/// one time.
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{Key, Limit, Limiter, ManualClock, Quota};
/// # #[tokio::main] async fn main() {
/// let clock = ManualClock::default();
/// let limiter = Limiter::builder().clock(clock.clone()).in_memory();
/// let (limit, key) = (Limit::new("mail", Quota::per_hour(1)), Key::id("alice"));
///
/// assert!(limiter.check(&limit, &key).await.is_ok());
/// assert!(limiter.check(&limit, &key).await.is_err());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.check(&limit, &key).await.is_ok());
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// A clock that stands this long after the Unix epoch. The default stands at the epoch.
    pub fn new(since_epoch: Duration) -> Self {
        Self(Arc::new(AtomicU64::new(to_ms(since_epoch))))
    }

    /// The time since the Unix epoch, in whole milliseconds.
    pub fn now(&self) -> Duration {
        Duration::from_millis(self.0.load(Relaxed))
    }

    /// Moves the clock to this time since the Unix epoch, forwards or back.
    pub fn set(&self, since_epoch: Duration) {
        self.0.store(to_ms(since_epoch), Relaxed);
    }

    /// Moves the clock forwards, by whole milliseconds.
    pub fn advance(&self, by: Duration) {
        let later = |now: u64| Some((now + to_ms(by)).min(LATEST_MS));
        let _ = self.0.fetch_update(Relaxed, Relaxed, later);
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}

fn to_ms(time: Duration) -> u64 {
    time.as_millis().min(LATEST_MS.into()) as u64
}
