//! Denials that Redis has just given, so that a flood is answered here.
//!
//! A request is answered only if all its limits are remembered, so the answer is the one that Redis
//! would give, with the same waits.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{
    algorithm::Reading,
    charge::Charge,
    clock::{Clock, Now},
    store::Answer,
    table::{Expiring, Table},
};

/// How long a reset or a refund on another instance can go unseen.
const LONGEST_MS: u64 = 100;
/// At this age one request asks Redis again while the rest are still answered here. Otherwise a
/// whole flood would reach Redis each time that an entry ends.
const RENEW_MS: u64 = 70;
const BYTES: usize = 4 << 20;
const VERSIONS: usize = 256;

pub(super) struct Recent {
    table: Table<Denial>,
    /// When the last entry ends. After that, requests skip the table.
    until: AtomicU64,
    /// Counts the changes to the counters that hash here, to spot an answer that one has outdated.
    versions: [AtomicU64; VERSIONS],
    clock: Clock,
}

struct Denial {
    charge: Charge,
    reading: Reading,
    heard: u64,
    until: u64,
    renew: u64,
}

impl Expiring for Denial {
    fn is_stale(&self, now: Now) -> bool {
        !self.holds_at(now.steady)
    }
}

impl Denial {
    fn holds_at(&self, now: u64) -> bool {
        (self.heard..self.until).contains(&now)
    }
}

/// The state of things when Redis was asked.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    at: u64,
    version: u64,
}

impl Recent {
    pub(super) fn new(clock: Clock) -> Self {
        let versions = std::array::from_fn(|_| AtomicU64::new(0));
        Self { table: Table::new(BYTES, &clock), until: AtomicU64::new(0), versions, clock }
    }

    pub(super) fn recall<'a>(&self, charges: impl Iterator<Item = &'a Charge>) -> Option<Answer> {
        let now = self.live_at()?;
        let mut renew = false;
        let recall = |charge: &Charge| {
            self.table.lock(charge.counter).update(charge.counter, |denial| {
                if !denial.holds_at(now) || !denial.charge.equals(charge) {
                    return None;
                }
                if now >= denial.renew {
                    (renew, denial.renew) = (true, u64::MAX);
                }
                Some(denial.reading.aged(now - denial.heard))
            })?
        };
        let answer = Answer { admitted: false, readings: charges.map(recall).collect::<Option<_>>()? };
        (!renew && !answer.readings.iter().all(Reading::fits)).then_some(answer)
    }

    pub(super) fn asking<'a>(&self, charges: impl Iterator<Item = &'a Charge>) -> Asked {
        Asked { at: self.clock.steady_ms(), version: self.version(charges) }
    }

    pub(super) fn answered<'a>(
        &self,
        asked: Asked,
        charges: impl Iterator<Item = &'a Charge> + Clone,
        answer: &Answer,
    ) {
        if answer.admitted {
            // What was remembered is out of date, if it is live or a manual clock can go back to it.
            if asked.at < self.until.load(SeqCst) || self.clock.manual_ms().is_some() {
                charges.for_each(|charge| self.table.lock(charge.counter).remove(charge.counter));
            }
            return;
        }
        // A manual clock stood at the time of asking when Redis read it.
        let heard = if self.clock.manual_ms().is_some() { asked.at } else { self.clock.steady_ms() };
        for (charge, &reading) in charges.clone().zip(&answer.readings) {
            let changes = [reading.reset, reading.blocked].into_iter().filter(|&wait| wait > 0);
            let until = asked.at + changes.fold(LONGEST_MS, u64::min);
            let denial = Denial { charge: charge.clone(), reading, heard, until, renew: asked.at + RENEW_MS };
            self.until.fetch_max(until, SeqCst);
            let mut shard = self.table.lock(charge.counter);
            if self.version(charges.clone()) == asked.version {
                shard.insert(charge.counter, denial);
            }
        }
    }

    pub(super) fn forget(&self, charge: &Charge) {
        self.versions[charge.counter.shard(VERSIONS)].fetch_add(1, SeqCst);
        self.table.lock(charge.counter).remove(charge.counter);
    }

    fn version<'a>(&self, charges: impl Iterator<Item = &'a Charge>) -> u64 {
        charges.map(|charge| self.versions[charge.counter.shard(VERSIONS)].load(SeqCst)).sum()
    }

    /// The time, if any entry may be live.
    fn live_at(&self) -> Option<u64> {
        let until = self.until.load(SeqCst);
        (until > 0).then(|| self.clock.steady_ms()).filter(|&now| now < until)
    }
}
