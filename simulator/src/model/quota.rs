//! The simulation's own words for limits, counters and quotas.

/// The limits that a simulated application has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    /// A rate of a few seconds, under any algorithm.
    Rate,
    /// A rate that the tenants share fairly.
    Pool,
    /// A fixed window of an hour.
    Hour,
    /// A billing period.
    Plan,
    /// A rate or a billing period that is paid for through leases.
    Leased,
    Slots,
    /// A rate for outbound calls, which wait for their turn.
    Partner,
    PerInstance,
    Shadow,
    /// A rate of minutes or hours that is no fixed window.
    Slow,
}

impl Name {
    pub const ALL: [Self; 10] = [
        Self::Rate,
        Self::Pool,
        Self::Hour,
        Self::Plan,
        Self::Leased,
        Self::Slots,
        Self::Partner,
        Self::PerInstance,
        Self::Shadow,
        Self::Slow,
    ];

    pub fn text(self) -> &'static str {
        ["rate", "pool", "hour", "plan", "leased", "slots", "partner", "per-instance", "shadow", "slow"]
            [self as usize]
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|name| name.text() == text)
    }
}

/// One key's budget under one limit. The key is `Key::id` of the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Counter {
    pub name: Name,
    pub key: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tenant {
    pub id: u8,
    pub weight: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    SlidingWindow,
    SlidingLog,
    SlidingCounter,
    FixedWindow,
    TokenBucket,
    LeakyBucket,
    Billing,
    Slots,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub algorithm: Algorithm,
    pub limit: u64,
    /// For slots this is their timeout. A billing period has none, as the setup says where its window ends.
    pub period: u64,
    pub burst: u64,
    pub credits: u64,
    pub overage: u64,
    /// How long a denial blocks the key.
    pub block: u64,
    /// Usage above this is forgiven.
    pub debt_cap: Option<u64>,
}

impl Quota {
    pub fn new(algorithm: Algorithm, limit: u64, period: u64) -> Self {
        Self { algorithm, limit, period, burst: limit, credits: 0, overage: 0, block: 0, debt_cap: None }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    pub fn is_billing(&self) -> bool {
        self.algorithm == Algorithm::Billing
    }

    /// Whether usage from an outage must reach Redis afterwards.
    pub fn catches_up(&self) -> bool {
        self.is_billing() || self.period >= 3_600_000
    }

    /// Whether it also has to reach the window in which it was admitted.
    pub fn is_long(&self) -> bool {
        self.is_billing() || self.algorithm == Algorithm::FixedWindow && self.period >= 3_600_000
    }

    /// Whether an idle key would admit this cost.
    pub fn could_fit(&self, cost: u64) -> bool {
        cost <= self.burst + self.credits + self.overage
    }

    /// The same quota with so many times the limit and the burst.
    pub fn times(self, factor: u64) -> Self {
        Self {
            limit: self.limit * factor,
            burst: self.burst * factor,
            credits: self.credits * factor,
            ..self
        }
    }

    /// A billing period under the override `unlimited`.
    pub fn uncapped(self) -> Self {
        let limit = 10_u64.pow(12);
        Self { limit, burst: limit, credits: 0, overage: 10_u64.pow(15), ..self }
    }

    /// The quota of a key that has room for only so many units. A bucket still refills as fast.
    pub fn with_room_for(self, units: u64) -> Self {
        let burst = self.burst.min(units);
        Self {
            limit: if self.is_bucket() { self.limit } else { burst },
            burst,
            debt_cap: self.debt_cap.map(|_| burst),
            ..self
        }
    }

    /// One instance's part of the quota in an outage.
    pub fn divided_by(self, instances: u64) -> Self {
        let burst = self.burst.div_ceil(instances);
        Self {
            limit: self.limit.div_ceil(instances),
            burst,
            credits: self.credits.div_ceil(instances),
            overage: self.overage.div_ceil(instances),
            debt_cap: self.debt_cap.map(|_| burst),
            ..self
        }
    }
}
