//! The time buckets of activity. Each ring has a fixed set of names that it uses in turn, so Redis's memory is bounded and
//! nothing has to be scanned for.

use std::time::Duration;

use crate::model::{DAY_MS, Key, identity};

/// Activity is kept for this long.
#[cfg_attr(not(feature = "toml"), allow(dead_code, unreachable_pub))]
pub const ACTIVITY_KEPT: Duration = Duration::from_millis(DAY_MS);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ring {
    pub(super) step_ms: u64,
    /// How far back it reaches.
    pub(super) span_ms: u64,
}

/// They have 249 buckets of up to 32 KiB, which is 8.2 MB.
pub(super) const RINGS: [Ring; 3] = [
    Ring { step_ms: 10_000, span_ms: 900_000 },
    Ring { step_ms: 60_000, span_ms: 3_600_000 },
    Ring { step_ms: 900_000, span_ms: DAY_MS },
];

impl Ring {
    pub(super) fn start_of(self, time: u64) -> u64 {
        time - time % self.step_ms
    }

    /// Whether the bucket for this `time` has not been used again yet.
    pub(super) fn reaches(self, time: u64, now: u64) -> bool {
        self.start_of(time) + self.span_ms >= self.start_of(now)
    }

    /// Which of the ring's buckets has this `time`. The ring has one more than its span needs, for the one that is being filled.
    pub(super) fn index_of(self, time: u64) -> u64 {
        time / self.step_ms % (self.span_ms / self.step_ms + 1)
    }

    pub(super) fn bucket_name(self, prefix: &str, time: u64) -> String {
        name(prefix, &format!("{}s={}", self.step_ms / 1000, self.index_of(time)))
    }
}

pub(super) fn instances_name(prefix: &str) -> String {
    name(prefix, "instances")
}

fn name(prefix: &str, part: &str) -> String {
    identity::redis_key_beside(prefix, &Key::global(), &format!("activity={part}"))
}
