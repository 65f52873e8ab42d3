//! This instance's decisions since they were last published.

use std::cmp::Reverse;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    heavy_keys::HeavyKeys,
    summary::{MAX_LINES, Summary, Totals},
};
use crate::{
    model::{Charge, PerThread},
    observe::Outcome,
};

/// An application could make up a name for each request.
const MAX_LIMITS: usize = 10_000;

#[derive(Default)]
pub(super) struct Tally(PerThread<Shard>);

/// The alignment keeps two shards' locks out of one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// By the limit's stored name.
    limits: HashMap<String, Totals>,
    keys: HeavyKeys,
}

impl Tally {
    #[inline]
    pub(super) fn add(&self, charge: &Charge, outcome: Outcome, is_shadow: bool) {
        let change = match outcome {
            Outcome::NotCharged | Outcome::Dropped => return,
            _ if !outcome.denies() => Totals { allowed: 1, ..Totals::default() },
            _ if is_shadow => Totals { shadow: 1, ..Totals::default() },
            _ => Totals { refused: 1, ..Totals::default() },
        };
        let mut counts = self.0.local().0.lock();
        let name = charge.limit.series().stored_name();
        if let Some(totals) = counts.limits.get_mut(name) {
            *totals += change;
        } else if counts.limits.len() < MAX_LIMITS {
            counts.limits.insert(name.to_owned(), change);
        }
        // A request that failed closed says nothing about its key.
        if change.refused > 0 && outcome != Outcome::FailedClosed {
            counts.keys.add(charge);
        }
    }

    /// Takes all that has been counted, with the keys that were refused most.
    pub(super) fn take(&self) -> Summary {
        let mut summary = Summary::default();
        for shard in self.0.iter() {
            let Counts { limits, keys } = std::mem::take(&mut *shard.0.lock());
            for (name, totals) in limits {
                *summary.limits.entry(name).or_default() += totals;
            }
            let mut keys = Vec::from_iter(keys.into_counts());
            // The order must not depend on the table's, so that the same decisions always give the same summary.
            keys.sort_unstable_by(|(a_limit, a_key, a), (b_limit, b_key, b)| {
                (Reverse(a), a_key.as_str(), a_limit.name()).cmp(&(
                    Reverse(b),
                    b_key.as_str(),
                    b_limit.name(),
                ))
            });
            for (limit, key, refused) in keys.into_iter().take(2 * MAX_LINES) {
                let name = format!("{} {key}", limit.series().stored_name());
                summary.keys.entry(name).or_default().refused += refused;
            }
        }
        summary.keep_most_refused();
        summary
    }
}
