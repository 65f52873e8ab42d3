use std::{
    fmt,
    time::{Duration, SystemTime},
};

use arrayvec::ArrayString;
use humantime::{format_rfc3339_millis, format_rfc3339_seconds};

use super::{
    algorithm::Algorithm,
    cycle::{Cycle, Edges, Window},
    extras::Extras,
    kind::Kind,
    period::{self, DAY_MS, whole_ms},
};
use crate::model::error::ConfigError;

pub(super) const MAX_LIMIT: u64 = 1_000_000_000_000;
const MAX_LOG_LIMIT: u64 = 10_000;
/// A bucket holds no more than drains in 100 years.
pub(crate) const MAX_DRAIN_MS: u64 = 36_525 * DAY_MS;

/// How much: a count per period, an [`Algorithm`], and for the buckets a burst.
///
/// ```
/// # use tower_weir::{Algorithm, Quota};
/// assert_eq!("100/min".parse::<Quota>()?, Quota::per_minute(100));
///
/// let logins = "5/15min".parse::<Quota>()?.with_algorithm(Algorithm::SlidingLog)?;
/// let bursty = Quota::per_second(20).token_bucket(40)?;
/// assert_eq!(bursty, "20/s burst 40".parse()?);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
///
/// Limits and bursts go up to 10<sup>12</sup>, and periods from 1 ms to 366 days. A limit of 0
/// denies everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(super) limit: u64,
    pub(super) period_ms: u64,
    pub(super) burst: u64,
    pub(super) kind: Kind,
}

impl Quota {
    /// `limit` units in each `period`, which is rounded up to whole milliseconds.
    ///
    /// # Errors
    ///
    /// If either is out of range.
    pub fn new(limit: u64, period: Duration) -> Result<Self, ConfigError> {
        if limit > MAX_LIMIT {
            return Err(ConfigError::new(format!(
                "a limit of {limit} is out of range; use 0 to {MAX_LIMIT}, or \"unlimited\""
            )));
        }
        Ok(Self::of(limit, whole_ms("period", period)?))
    }

    /// `limit` units in any one second.
    pub const fn per_second(limit: u32) -> Self {
        Self::of(limit as u64, 1000)
    }

    /// `limit` units in any one minute.
    pub const fn per_minute(limit: u32) -> Self {
        Self::of(limit as u64, 60_000)
    }

    /// `limit` units in any one hour.
    pub const fn per_hour(limit: u32) -> Self {
        Self::of(limit as u64, 3_600_000)
    }

    /// `limit` units in any 24 hours.
    pub const fn per_day(limit: u32) -> Self {
        Self::of(limit as u64, DAY_MS)
    }

    /// `slots` requests in flight at once. A request holds its cost in slots until its response ends, or its
    /// [`Permit`](crate::Permit) or last [`Allowed`](crate::Allowed) is dropped.
    pub const fn concurrent(slots: u32) -> Self {
        Self { kind: Kind::Slots, ..Self::of(slots as u64, 1000) }
    }

    /// Admits everything, counts nothing and sends no headers.
    pub const fn unlimited() -> Self {
        Self::of(u64::MAX, 1000)
    }

    /// The same rate, counted by `algorithm`. A token bucket gets its limit as its burst.
    ///
    /// # Errors
    ///
    /// For a `SlidingLog` above 10,000, and for `LeakyBucket`, whose queue must be stated with
    /// [`leaky_bucket`](Self::leaky_bucket).
    pub fn with_algorithm(self, algorithm: Algorithm) -> Result<Self, ConfigError> {
        self.shaped(algorithm, None)
    }

    /// The same rate as a token bucket that admits `burst` units at once.
    ///
    /// # Errors
    ///
    /// If the burst is 0, is out of range, or would take over 100 years to drain.
    pub fn token_bucket(self, burst: u64) -> Result<Self, ConfigError> {
        self.shaped(Algorithm::TokenBucket, Some(burst))
    }

    /// The same rate as a leaky bucket that queues `burst` units and releases them evenly.
    ///
    /// # Errors
    ///
    /// As for [`token_bucket`](Self::token_bucket).
    pub fn leaky_bucket(self, burst: u64) -> Result<Self, ConfigError> {
        self.shaped(Algorithm::LeakyBucket, Some(burst))
    }

    /// The same quota with another `limit`, which can be larger than the constructors take. A burst that differed from the
    /// limit stays.
    ///
    /// # Errors
    ///
    /// If the limit is out of range for the algorithm, or this quota is unlimited and so has no period.
    pub fn with_limit(self, limit: u64) -> Result<Self, ConfigError> {
        if self.is_unlimited() {
            return Err(ConfigError::new("an unlimited quota has no period; call `with_limit` on a rate"));
        }
        if self.is_concurrent() && limit > u32::MAX.into() {
            return Err(ConfigError::new(format!("{limit} slots are out of range; use up to {}", u32::MAX)));
        }
        let changed = Self { limit: Self::new(limit, Duration::from_secs(1))?.limit, burst: limit, ..self };
        changed.shaped(self.algorithm(), self.own_burst())
    }

    /// The units per period; `u64::MAX` if unlimited.
    pub const fn limit(&self) -> u64 {
        self.limit
    }

    /// The period. It is nominal for the calendar, with a month of 30 days and a quarter of 90, and one second for requests in flight.
    pub const fn period(&self) -> Duration {
        Duration::from_millis(self.period_ms)
    }

    /// The most units that are ever available at once: a bucket's burst, or else the limit.
    pub const fn burst(&self) -> u64 {
        self.burst
    }

    /// How the quota is counted.
    pub const fn algorithm(&self) -> Algorithm {
        match self.kind {
            Kind::Rate(algorithm) => algorithm,
            Kind::BillingPeriod { .. } => Algorithm::FixedWindow,
            Kind::Slots => Algorithm::Concurrent,
        }
    }

    /// Whether this is [`Quota::unlimited`].
    pub const fn is_unlimited(&self) -> bool {
        self.limit == u64::MAX
    }

    const fn of(limit: u64, period_ms: u64) -> Self {
        Self { limit, period_ms, burst: limit, kind: Kind::Rate(Algorithm::SlidingWindow) }
    }

    pub(crate) const fn kind(&self) -> &Kind {
        &self.kind
    }

    pub(super) const fn cycle(&self) -> Option<Cycle> {
        match self.kind {
            Kind::BillingPeriod { cycle, .. } => Some(cycle),
            Kind::Rate(_) | Kind::Slots => None,
        }
    }

    pub(super) const fn extras(&self) -> Extras {
        match self.kind {
            Kind::BillingPeriod { extras, .. } => extras,
            Kind::Rate(_) | Kind::Slots => Extras::NONE,
        }
    }

    /// Only a billing period has extras, so any other quota stays as it is.
    pub(super) const fn changing_extras(mut self, new: Extras) -> Self {
        if let Kind::BillingPeriod { extras, .. } = &mut self.kind {
            *extras = new;
        }
        self
    }

    /// Whether usage above the burst makes the key wait longer. In a log or a fixed window every unit ends at its own time.
    pub(crate) fn keeps_debt(&self) -> bool {
        self.algorithm().is_bucket() || self.algorithm() == Algorithm::SlidingCounter
    }

    pub(crate) fn shaped(self, algorithm: Algorithm, burst: Option<u64>) -> Result<Self, ConfigError> {
        let limit = self.limit;
        let problem = match (algorithm, burst) {
            _ if self.is_unlimited() => return Ok(self),
            (_, None) if algorithm == self.algorithm() && self.has_own_algorithm() => return Ok(self),
            _ if self.has_own_algorithm() => {
                format!(
                    "\"{self}\" takes no algorithm and no burst; leave them out, or write a rate such as \"100/30d\""
                )
            }
            (Algorithm::Concurrent, _) => {
                format!("requests in flight have no period; write \"{limit} concurrent\"")
            }
            (_, Some(_)) if !algorithm.is_bucket() => {
                format!("{algorithm} has no burst; use token-bucket or leaky-bucket, or leave the burst out")
            }
            (Algorithm::SlidingLog, _) if limit > MAX_LOG_LIMIT => format!(
                "sliding-log takes limits up to {MAX_LOG_LIMIT}, not {limit}; use sliding-window, which takes any"
            ),
            (Algorithm::LeakyBucket, None) => "leaky-bucket needs a burst, the size of its queue; \
                 write `burst = 10`, or call `leaky_bucket(10)`"
                .to_owned(),
            (_, Some(burst)) if limit > 0 && !(1..=self.max_burst()).contains(&burst) => format!(
                "a burst of {burst} is out of range; at {} use 1 to {}, \
                 as a burst is at most {MAX_LIMIT} and drains within 100 years",
                self.bare_rate(),
                self.max_burst()
            ),
            _ => {
                let burst = burst.filter(|_| limit > 0).unwrap_or(limit);
                return Ok(Self { kind: Kind::Rate(algorithm), burst, ..self });
            }
        };
        Err(ConfigError::new(problem))
    }

    /// The burst, unless it only follows the limit.
    pub(super) fn own_burst(&self) -> Option<u64> {
        (self.burst != self.limit || self.algorithm() == Algorithm::LeakyBucket).then_some(self.burst.max(1))
    }

    /// The count and the period, without an algorithm and a burst.
    pub(crate) fn bare_rate(self) -> Self {
        if self.has_own_algorithm() { self } else { Self::of(self.limit, self.period_ms) }
    }

    /// Whether the rate itself says how it is counted, so that a default algorithm gives way.
    pub(crate) fn has_own_algorithm(&self) -> bool {
        !matches!(self.kind, Kind::Rate(_))
    }

    pub(crate) fn is_concurrent(&self) -> bool {
        matches!(self.kind, Kind::Slots)
    }

    /// For a billing period, the edges of its windows around the time `at`.
    pub(crate) fn edges(&self, at: impl FnOnce() -> u64) -> Option<Edges> {
        self.cycle().map(|cycle| cycle.edges(self.period_ms, at()))
    }

    pub(crate) fn is_billing_period(&self) -> bool {
        matches!(self.kind, Kind::BillingPeriod { .. })
    }

    /// Whether an outage starts from what Redis last said of a key. Under a shorter period, starting from zero gives
    /// little away.
    pub(crate) fn is_remembered(&self) -> bool {
        self.is_billing_period() || !self.is_concurrent() && self.period_ms > 60_000
    }

    /// Whether usage from an outage reaches Redis afterwards. Under a shorter period, charging it late could deny a
    /// client that kept to its limit.
    pub(crate) fn catches_up(&self) -> bool {
        self.is_billing_period() || !self.is_concurrent() && self.period_ms >= 3_600_000
    }

    /// Whether such usage can also be dated, as it counts until a window ends.
    pub(crate) fn is_long_window(&self) -> bool {
        match self.kind {
            Kind::Rate(algorithm) => algorithm == Algorithm::FixedWindow && self.period_ms >= 3_600_000,
            Kind::BillingPeriod { .. } => true,
            Kind::Slots => false,
        }
    }

    /// The fixed window that holds the time `at`.
    pub(crate) fn window(&self, at: u64) -> Window {
        let start = at - at % self.period_ms;
        self.edges(|| at).map_or(Window { start, end: start + self.period_ms }, |edges| edges.window(at))
    }

    fn max_burst(&self) -> u64 {
        let drains = u128::from(MAX_DRAIN_MS) * u128::from(self.limit) / u128::from(self.period_ms);
        drains.min(MAX_LIMIT.into()) as u64
    }

    pub(crate) const fn period_ms(&self) -> u64 {
        self.period_ms
    }

    /// Quotas with equal tags can take over each other's counts. The tag ends the name of a key in
    /// Redis, so it is part of the state format.
    pub(crate) fn tag(&self) -> ArrayString<20> {
        let mut tag = ArrayString::new();
        match self.kind {
            Kind::Rate(algorithm) => {
                tag.push_str(algorithm.tag());
                tag.push_str(itoa::Buffer::new().format(self.period_ms));
            }
            Kind::BillingPeriod { .. } => tag.push_str("bill"),
            Kind::Slots => tag.push_str(Algorithm::Concurrent.tag()),
        }
        tag
    }

    /// Some rate or number of slots that has this [`tag`](Self::tag), and so the same counters.
    pub(crate) fn with_tag(tag: &str) -> Option<Self> {
        let (code, period_ms) = tag.split_at_checked(2)?;
        let (_, algorithm) =
            <Algorithm as crate::model::Word>::WORDS.iter().find(|(_, algorithm)| algorithm.tag() == code)?;
        if *algorithm == Algorithm::Concurrent {
            return Some(Self::concurrent(1));
        }
        let rate = Self::new(1, Duration::from_millis(period_ms.parse().ok()?)).ok()?;
        rate.shaped(*algorithm, algorithm.is_bucket().then_some(1)).ok()
    }

    /// The longest that an admitted request of this cost is held back. Only a leaky bucket does that.
    pub(crate) fn longest_delay(&self, cost: u64) -> Duration {
        let ahead =
            if self.algorithm() == Algorithm::LeakyBucket { self.burst.saturating_sub(cost) } else { 0 };
        Duration::from_millis(
            (u128::from(ahead) * u128::from(self.period_ms) / u128::from(self.limit.max(1))) as u64,
        )
    }

    /// For how many milliseconds a rate's units count: one period, or as many as a full bucket takes to drain.
    pub(crate) fn counts_for_ms(&self) -> u64 {
        self.period_ms.saturating_mul(self.burst.div_ceil(self.limit.max(1)).max(1))
    }

    /// Whether a request of this cost is admitted by an idle key.
    pub(crate) const fn could_fit(&self, cost: u64) -> bool {
        cost <= self.capacity() && self.capacity() > 0
    }

    /// The lower rate and the lower burst of two quotas that have the same tag.
    pub(crate) fn stricter(self, other: Self) -> Self {
        let lower = Self { limit: self.limit.min(other.limit), burst: self.burst.min(other.burst), ..self };
        lower.changing_extras(self.extras().stricter(other.extras()))
    }

    /// One instance's part of the rate with its fractions, as a bucket that has room for `cost`. A window gets no
    /// other burst, as a bucket would add that to the window's limit.
    pub(crate) fn paced(self, instances: u64, cost: u64) -> Self {
        // This keeps the period within what a tag can hold.
        let instances = instances.min(10_000);
        let burst = if self.algorithm() == Algorithm::TokenBucket { self.burst / instances } else { 0 };
        let period_ms = self.period_ms * instances;
        Self { period_ms, burst: burst.max(cost).max(1), kind: Kind::Rate(Algorithm::TokenBucket), ..self }
    }

    /// The same rate for a key that has room for only so many `units`. A bucket still refills as fast.
    pub(crate) fn with_room_for(self, units: u64) -> Self {
        let limit = if self.algorithm().is_bucket() { self.limit } else { self.limit.min(units) };
        Self { limit, burst: self.burst.min(units), ..self }
    }

    /// One instance's part of the quota, rounded up.
    pub(crate) fn local_part(self, instances: u64) -> Self {
        let extras = self.extras().local_part(instances);
        let local_quota = Self { limit: self.limit.div_ceil(instances), ..self.changing_extras(extras) };
        Self { burst: self.burst.div_ceil(instances).min(local_quota.max_burst()), ..local_quota }
    }
}

/// Writes the whole quota, in a form that parses again.
impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unlimited() {
            return f.write_str("unlimited");
        }
        let algorithm = match self.kind {
            Kind::Rate(algorithm) => algorithm,
            Kind::BillingPeriod { cycle: Cycle::From(start), extras } => {
                let [start, end] = [start, start + self.period_ms].map(|ms| {
                    let write = if ms % 1000 == 0 { format_rfc3339_seconds } else { format_rfc3339_millis };
                    write(SystemTime::UNIX_EPOCH + Duration::from_millis(ms))
                });
                return write!(f, "{} between {start} and {end}{extras}", self.limit);
            }
            #[cfg(feature = "calendar")]
            Kind::BillingPeriod { cycle: Cycle::Calendar(calendar), extras } => {
                return write!(f, "{}/{calendar}{extras}", self.limit);
            }
            Kind::Slots => return write!(f, "{} concurrent", self.limit),
        };
        match period::largest_unit(self.period_ms) {
            (1, unit) => write!(f, "{}/{unit}", self.limit)?,
            (count, unit) => write!(f, "{}/{count}{unit}", self.limit)?,
        }
        match algorithm {
            Algorithm::SlidingWindow => Ok(()),
            Algorithm::TokenBucket if self.burst != self.limit => write!(f, " burst {}", self.burst),
            Algorithm::LeakyBucket => write!(f, " leaky-bucket burst {}", self.burst),
            algorithm => write!(f, " {algorithm}"),
        }
    }
}

/// Costs and debts saturate here, far above any limit and within what Lua counts exactly.
pub(crate) const MAX_UNITS: u64 = 100_000_000_000_000;

/// What a counter is held to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) quota: Quota,
    /// How long a denial blocks the key, or 0.
    pub(crate) block_ms: u64,
    /// How long an instance's slots stand without a renewal.
    pub(crate) slot_timeout_ms: u32,
    /// Usage above this is forgiven.
    pub(crate) debt_cap: Option<u64>,
}

impl Bounds {
    /// How many of the `used` units count.
    pub(crate) fn cap_debt(&self, used: u64) -> u64 {
        used.min(self.debt_cap.unwrap_or(u64::MAX))
    }
}
