//! What a seed picks: the limits, and what happens to them.

use std::time::Duration;

use fastrand::Rng;
use tower_weir::{Algorithm, Charge, Key, Limit, Quota};
use weir_tests::{ALGORITHMS, Fault, ms, quota};

use super::INSTANCES;
use crate::limiter::{DAY, between};

pub const KEYS: usize = 3;
/// How long every block lasts.
pub const BLOCK: Duration = Duration::from_secs(120);
/// The month's quotas, which plans and overrides choose from.
pub const PLANS: [u32; 3] = [20, 35, 50];
pub const LEASED: u32 = 400;
/// The limit, the credits and the overage of the paid plan.
pub const PAID: [u64; 3] = [14, 12, 9];
/// Midnight on 1 January 2026, when the month, the quarter and the year begin.
pub const NEW_YEAR: u64 = 1_767_225_600_000;
pub const SLOTS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Month,
    /// Its period is a day, so nothing comes back within a run.
    Rate,
    /// A month too.
    Leased,
    /// A month with credits and overage, which is never reset.
    Paid,
    Slots,
}

pub struct Limits {
    rate: Limit,
    pub rate_is_fixed: bool,
    pub rate_blocks: bool,
    /// Whether an instance of state format 1 charges the month too. Otherwise each plan has a period of its own.
    pub is_upgrading: bool,
    /// Whether tenants share the slots, and the rate if that can be shared.
    is_fair: bool,
    /// Each key's quota for the month.
    pub plans: [u32; KEYS],
}

impl Limits {
    pub fn pick(rng: &mut Rng) -> Self {
        // Only a token bucket can be fair, so it comes more often.
        let algorithm =
            ALGORITHMS.get(rng.usize(..ALGORITHMS.len() + 2)).copied().unwrap_or(Algorithm::TokenBucket);
        let rate = Limit::new("rate", quota(algorithm, rng.u64(6..20), 86_400_000));
        let rate_blocks = rng.bool();
        Self {
            rate: if rate_blocks { rate.block_for(BLOCK).unwrap() } else { rate },
            rate_is_fixed: algorithm == Algorithm::FixedWindow,
            rate_blocks,
            is_upgrading: rng.bool(),
            is_fair: rng.bool(),
            plans: [PLANS[0]; KEYS],
        }
    }

    /// What a request costs that comes to the instance `at`. Two instances share a tenant's slots.
    pub fn charge(&self, kind: Kind, key: usize, at: usize, cost: u64) -> Charge {
        let (limit, key) = self.of(kind, key);
        let charge = Charge::new(&limit, &key).cost(cost);
        let is_a_bucket = limit.quota().algorithm() == Algorithm::TokenBucket && !self.rate_blocks;
        match kind {
            Kind::Slots if self.is_fair => charge.fair_to(&Key::id(at % 2), 1),
            Kind::Rate if self.is_fair && is_a_bucket => charge.fair_to(&Key::id(at), 1 + at as u32),
            _ => charge,
        }
    }

    pub fn of(&self, kind: Kind, key: usize) -> (Limit, Key) {
        let limit = match kind {
            Kind::Month => {
                let period = if self.is_upgrading {
                    0
                } else {
                    PLANS.iter().position(|plan| *plan == self.plans[key]).unwrap()
                };
                let periods =
                    [Quota::per_month(0), Quota::per_year(0), between(0, NEW_YEAR, NEW_YEAR + 20 * DAY)];
                Limit::new("month", periods[period].with_limit(self.plans[key].into()).unwrap())
            }
            Kind::Paid => {
                let [limit, credits, overage] = PAID;
                Limit::new(
                    "paid",
                    format!("{limit}/quarter credits {credits} overage {overage}").parse().unwrap(),
                )
            }
            Kind::Rate => self.rate.clone(),
            Kind::Leased => Limit::new("leased", Quota::per_month(LEASED)).leased().unwrap(),
            // No share expires within a run, so Redis is right only if it is told.
            Kind::Slots => {
                Limit::new("slots", Quota::concurrent(SLOTS as u32)).slot_timeout(ms(3_600_000)).unwrap()
            }
        };
        (limit, Key::id(key))
    }
}

/// `at` is an instance. Without one, an operator acts through a connection that has no faults.
#[derive(Clone, Debug)]
pub enum Step {
    Request {
        at: usize,
        key: usize,
        kinds: Vec<Kind>,
        cost: u64,
    },
    /// So many requests at once, spread over the instances.
    Burst {
        key: usize,
        kind: Kind,
        requests: usize,
    },
    /// A request whose caller goes as soon as it has asked.
    HangUp {
        at: usize,
        key: usize,
        kinds: Vec<Kind>,
        cost: u64,
    },
    /// One of the key's requests in flight ends.
    End {
        key: usize,
        which: usize,
    },
    /// A request waits for all of the key's slots, while those in flight end.
    Wait {
        at: usize,
        key: usize,
    },
    /// Settles one of the month's open reservations.
    Settle {
        which: usize,
        cost: u64,
    },
    /// Extends one of them.
    Extend {
        which: usize,
        cost: u64,
    },
    /// An instance of state format 1 records units of the month.
    OldRelease {
        key: usize,
        cost: u64,
    },
    Record {
        at: usize,
        key: usize,
        cost: u64,
    },
    Block {
        at: Option<usize>,
        key: usize,
        kind: Kind,
    },
    /// What `weir block` adds to a block on the counter.
    BlockByName {
        key: usize,
        kind: Kind,
    },
    Reset {
        key: usize,
        kind: Kind,
    },
    Unblock {
        key: usize,
        kind: Kind,
    },
    Override {
        key: usize,
        quota: Option<u32>,
    },
    Plan {
        key: usize,
        quota: u32,
    },
    Fault {
        at: usize,
        fault: Fault,
    },
    Heal {
        at: usize,
    },
    /// The instance stops, with a `flush` if it can reach Redis, and a new one starts.
    Restart {
        at: usize,
    },
    /// Redis is killed, and comes back with its data.
    RestartRedis,
    TimePasses,
}

impl Step {
    /// The key that the step is about, unless it can bear on any.
    pub fn key(&self) -> Option<usize> {
        match *self {
            Self::Request { key, .. }
            | Self::Burst { key, .. }
            | Self::HangUp { key, .. }
            | Self::End { key, .. }
            | Self::Wait { key, .. }
            | Self::Record { key, .. }
            | Self::Block { key, .. }
            | Self::BlockByName { key, .. }
            | Self::Reset { key, .. }
            | Self::Unblock { key, .. }
            | Self::OldRelease { key, .. }
            | Self::Override { key, .. }
            | Self::Plan { key, .. } => Some(key),
            _ => None,
        }
    }

    pub fn pick(rng: &mut Rng) -> Self {
        let (at, key, cost) = (rng.usize(..INSTANCES), rng.usize(..KEYS), rng.u64(1..4));
        let (kind, plan) =
            (if rng.bool() { Kind::Month } else { Kind::Rate }, PLANS[rng.usize(..PLANS.len())]);
        let mut kinds = vec![kind];
        kinds.extend(
            [Kind::Month, Kind::Rate, Kind::Leased, Kind::Paid, Kind::Slots]
                .into_iter()
                .filter(|other| *other != kind && rng.u8(..4) == 0),
        );
        let faults =
            [Fault::Down, Fault::Down, Fault::Down, Fault::Freeze, Fault::Cut, Fault::Delay(ms(1), ms(8))];
        match rng.u16(..270) {
            250..=255 => Self::Extend { which: rng.usize(..), cost },
            256..=261 => Self::OldRelease { key, cost },
            262..=266 => Self::Unblock { key, kind },
            267..=269 => Self::Burst { key, kind: Kind::Paid, requests: 6 },
            200..=214 => Self::Request { at, key, kinds: vec![Kind::Slots], cost },
            215..=246 => Self::End { key, which: rng.usize(..) },
            247..=249 => Self::Wait { at, key },
            0..=111 => Self::Request { at, key, kinds, cost },
            112 | 113 => Self::BlockByName { key, kind: kinds[rng.usize(..kinds.len())] },
            114..=121 => Self::Burst { key, kind, requests: 6 },
            122..=127 => Self::Burst { key, kind: Kind::Leased, requests: 24 },
            128..=130 => Self::HangUp { at, key, kinds, cost },
            131..=148 => Self::Settle { which: rng.usize(..), cost: rng.u64(..6) },
            149..=152 => Self::Record { at, key, cost },
            153..=156 => Self::Block { at: rng.bool().then_some(at), key, kind },
            157..=166 => Self::Reset { key, kind },
            167..=169 => Self::Override { key, quota: rng.bool().then_some(plan) },
            170..=174 => Self::Plan { key, quota: plan },
            175..=183 => Self::Fault { at, fault: faults[rng.usize(..faults.len())] },
            184..=192 => Self::Heal { at },
            193 | 194 => Self::Restart { at },
            195 => Self::RestartRedis,
            _ => Self::TimePasses,
        }
    }
}
