//! What stays the same throughout a run: the machines, the server and the limits. Each seed turns on only some features, as a
//! bug often shows only when the others are absent.

use std::collections::BTreeMap;

use fastrand::Rng;
use tower_weir::FailurePolicy;

use crate::model::{Algorithm, Name, Quota};

/// Midnight on 1 January 2026, when every long window ends and the next one begins.
pub const BOUNDARY: u64 = 1_767_225_600_000;
/// How long a request waits for Redis. This is the limiter's default.
pub const DEADLINE: u64 = 250;
pub const THRESHOLDS: [u32; 2] = [50, 100];
pub const TENANTS: u8 = 3;
pub const DAY: u64 = 86_400_000;

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub start: u64,
    pub machines: Vec<Machine>,
    /// The limiter's `instances` setting.
    pub divisor: u64,
    pub is_sharded: bool,
    pub has_network_faults: bool,
    pub storage: Storage,
    pub period: Period,
    pub limits: BTreeMap<Name, LimitSetup>,
    /// Whether the limit `Plan` has thresholds.
    pub notifies: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// How far its clock is ahead of Redis's.
    pub skew: i64,
    /// The longest time that a packet takes in one direction.
    pub max_latency: u64,
}

/// What can happen to the data in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// With `appendonly`, it restarts with all its data.
    Durable,
    /// With `appendonly`, it can also come back empty, or from a backup.
    Replaceable,
    /// Without `appendonly`, it comes back from its last snapshot, or empty. After a clean stop it has all its data.
    Snapshots,
    Evicting,
}

/// The window of the billing periods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Day,
    Month,
    Between,
    /// Each plan has another length, and they all began at the boundary.
    ByPlan,
}

#[derive(Clone, Copy, Debug)]
pub struct LimitSetup {
    /// The smallest plan. The others are multiples of it.
    pub quota: Quota,
    pub policy: FailurePolicy,
    pub is_fair: bool,
    /// How long a request through the layer may wait.
    pub max_wait: Option<u64>,
}

impl Setup {
    pub fn new(seed: u64, rng: &mut Rng) -> Self {
        use Storage::*;
        let crosses_boundary = rng.bool();
        let periods = [Period::Day, Period::Month, Period::Between, Period::ByPlan];
        let machines = Vec::from_iter((0..rng.usize(2..=3)).map(|_| Machine::new(rng)));
        let mut setup = Self {
            seed,
            start: if crosses_boundary {
                BOUNDARY - rng.u64(1000..12_000)
            } else {
                BOUNDARY + rng.u64(60_000..600_000)
            },
            divisor: if one_in(rng, 4) { machines.len() as u64 } else { 1 },
            machines,
            is_sharded: one_in(rng, 3),
            has_network_faults: !one_in(rng, 6),
            storage: pick(rng, &[Durable, Durable, Durable, Replaceable, Snapshots, Evicting]),
            period: pick(rng, if crosses_boundary { &periods[..3] } else { &periods }),
            limits: BTreeMap::new(),
            notifies: one_in(rng, 3),
        };
        while setup.limits.keys().all(|name| *name == Name::Shadow) {
            for name in Name::ALL {
                let odds = match name {
                    Name::Rate | Name::Plan => 2,
                    Name::Slots => 3,
                    _ => 5,
                };
                if one_in(rng, odds) {
                    setup.limits.insert(name, LimitSetup::new(name, rng));
                }
            }
        }
        setup
    }

    pub fn has_credits(&self) -> bool {
        self.limits.get(&Name::Plan).is_some_and(|plan| plan.quota.credits > 0)
    }
}

impl Machine {
    fn new(rng: &mut Rng) -> Self {
        let max_skew = pick(rng, &[0, 0, 50, 3000]);
        Self { skew: rng.i64(-max_skew..=max_skew), max_latency: pick(rng, &[0, 1, 3, 15]) }
    }
}

impl LimitSetup {
    fn new(name: Name, rng: &mut Rng) -> Self {
        use Algorithm::*;
        use FailurePolicy::*;
        let refundable = [SlidingWindow, SlidingLog, SlidingCounter, FixedWindow, TokenBucket];
        let mut quota = match name {
            Name::Rate | Name::PerInstance | Name::Shadow if one_in(rng, 6) => rate(rng, &[LeakyBucket]),
            Name::Rate | Name::PerInstance | Name::Shadow | Name::Partner => rate(rng, &refundable),
            Name::Slow => {
                let algorithm = pick(rng, &[SlidingWindow, SlidingLog, TokenBucket]);
                Quota::new(algorithm, rng.u64(10..40), pick(rng, &[120_000, 3_600_000]))
            }
            Name::Pool => rate(rng, &[TokenBucket]).times(2),
            Name::Hour => Quota::new(FixedWindow, rng.u64(10..40), 3_600_000),
            Name::Plan => Quota {
                credits: if rng.bool() { rng.u64(5..40) } else { 0 },
                overage: if one_in(rng, 3) { rng.u64(5..30) } else { 0 },
                ..Quota::new(Billing, rng.u64(10..60), 0)
            },
            Name::Leased if rng.bool() => Quota::new(Billing, rng.u64(150..600), 0),
            Name::Leased => Quota::new(pick(rng, &refundable), rng.u64(80..200), rng.u64(2000..12_000)),
            Name::Slots => Quota::new(Slots, rng.u64(2..8), rng.u64(1500..4000)),
        };
        let can_wait = name == Name::Slots || name == Name::Rate && quota.algorithm != LeakyBucket;
        let max_wait = (can_wait && one_in(rng, 4)).then(|| rng.u64(100..1500));
        if matches!(name, Name::Rate | Name::Hour | Name::Plan) && max_wait.is_none() && one_in(rng, 3) {
            quota.block = rng.u64(500..6000);
        }
        let is_fair = name == Name::Pool || name == Name::Slots && one_in(rng, 3);
        Self { quota, policy: pick(rng, &[Local, Local, Local, Local, Open, Closed]), is_fair, max_wait }
    }
}

fn rate(rng: &mut Rng, algorithms: &[Algorithm]) -> Quota {
    // Above a limit of 64, a sliding window rounds its times.
    let limit = if one_in(rng, 5) { rng.u64(65..100) } else { rng.u64(4..16) };
    let mut quota = Quota::new(pick(rng, algorithms), limit, rng.u64(700..6000));
    if quota.is_bucket() {
        quota.burst = rng.u64(limit / 2 + 1..2 * limit);
    }
    quota
}

pub fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
