//! Where the time comes from.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

/// The year 6429. Stored times have six bytes, and waits are added to them.
pub(crate) const LATEST_MS: u64 = 1 << 47;

/// The clock that a [`Limiter`](crate::Limiter) counts by.
///
/// The default is the store's own: `TIME` in Redis, so that the instances' clocks do not matter,
/// and the system's in memory. There, only fixed windows follow the system clock when it is stepped.
#[derive(Clone, Debug, Default)]
pub struct Clock(Source);

#[derive(Clone, Debug, Default)]
enum Source {
    #[default]
    Store,
    System,
    Manual(ManualClock),
    /// Like `Store`, but this process's time is tokio's, and was `start_ms` at the `start`.
    #[cfg(feature = "_simulation")]
    Simulated {
        start: tokio::time::Instant,
        start_ms: u64,
    },
    #[cfg(test)]
    Apart {
        wall: ManualClock,
        steady: ManualClock,
    },
}

impl Clock {
    /// This machine's clock, for Redis hosts that refuse `TIME` in scripts.
    ///
    /// Keep the instances' clocks in step: one that runs ahead frees quota early by as much.
    pub fn system() -> Self {
        Self(Source::System)
    }

    /// The default clock of a simulated machine, which shows `now_ms` and then follows tokio's time. It is not public API.
    #[cfg(feature = "_simulation")]
    #[doc(hidden)]
    pub fn simulated(now_ms: u64) -> Self {
        Self(Source::Simulated { start: tokio::time::Instant::now(), start_ms: now_ms })
    }

    /// Milliseconds since the epoch by the wall clock, which can step either way.
    pub(crate) fn wall_ms(&self) -> u64 {
        match &self.0 {
            Source::Store | Source::System => system_ms(),
            Source::Manual(clock) => clock.0.load(Relaxed),
            #[cfg(feature = "_simulation")]
            Source::Simulated { start, start_ms } => start_ms + to_ms(start.elapsed()),
            #[cfg(test)]
            Source::Apart { wall, .. } => wall.0.load(Relaxed),
        }
    }

    /// Milliseconds since the epoch by a clock that never steps. It was set by the wall clock once.
    pub(crate) fn steady_ms(&self) -> u64 {
        static START: LazyLock<(u64, Instant)> = LazyLock::new(|| (system_ms(), Instant::now()));
        match &self.0 {
            Source::Store | Source::System => START.0 + to_ms(START.1.elapsed()),
            Source::Manual(clock) => clock.0.load(Relaxed),
            #[cfg(feature = "_simulation")]
            Source::Simulated { start, start_ms } => start_ms + to_ms(start.elapsed()),
            #[cfg(test)]
            Source::Apart { steady, .. } => steady.0.load(Relaxed),
        }
    }

    pub(crate) fn now(&self) -> Now {
        Now { wall: self.wall_ms(), steady: self.steady_ms() }
    }

    /// The time to give Redis, or `None` if it reads its own.
    pub(crate) fn supplied_ms(&self) -> Option<u64> {
        match self.0 {
            Source::Store => None,
            #[cfg(feature = "_simulation")]
            Source::Simulated { .. } => None,
            _ => Some(self.wall_ms()),
        }
    }

    pub(crate) fn manual_ms(&self) -> Option<u64> {
        match &self.0 {
            Source::Manual(clock) => Some(clock.0.load(Relaxed)),
            _ => None,
        }
    }

    /// A clock whose wall time can be stepped while its steady time goes on.
    #[cfg(test)]
    pub(crate) fn apart(wall: &ManualClock, steady: &ManualClock) -> Self {
        Self(Source::Apart { wall: wall.clone(), steady: steady.clone() })
    }
}

/// Both of a [`Clock`]'s times, in milliseconds since the epoch.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub(crate) wall: u64,
    pub(crate) steady: u64,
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

fn system_ms() -> u64 {
    since_epoch(SystemTime::now())
}

fn to_ms(time: Duration) -> u64 {
    time.as_millis().min(LATEST_MS.into()) as u64
}

/// The milliseconds since the epoch, or the nearest that a clock can show.
pub(crate) fn since_epoch(time: SystemTime) -> u64 {
    to_ms(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

/// The time that is so many milliseconds after the epoch.
pub(crate) fn to_time(ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(ms)
}
