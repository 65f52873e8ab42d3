//! Denials that Redis has just given, so that a flood is answered here.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    model::{Charge, Clock, Now},
    store::{
        Answer,
        table::{Expiring, Table},
    },
};

/// How long a reset or a refund on another instance can go unseen.
const LONGEST_MS: u64 = 100;
/// At this age one request asks Redis again while the rest are still answered here. Otherwise a
/// whole flood would reach Redis each time that an entry ends.
const RENEW_MS: u64 = 70;
const BYTES: usize = 4 << 20;
const VERSIONS: usize = 256;

pub(super) struct Recent {
    table: Table<Remembered>,
    /// When the last entry ends.
    until: AtomicU64,
    /// Each counts this instance's refunds and resets of the counters that hash to it. If it has risen
    /// while Redis was being asked, the answer may be out of date and is not remembered.
    versions: [AtomicU64; VERSIONS],
    clock: Clock,
}

struct Remembered {
    charge: Charge,
    reading: Reading,
    heard: u64,
    until: u64,
    renew: u64,
}

impl Expiring for Remembered {
    fn is_stale(&self, now: Now) -> bool {
        !self.holds_at(now.steady)
    }
}

impl Remembered {
    fn holds_at(&self, now: u64) -> bool {
        (self.heard..self.until).contains(&now)
    }
}

/// How many of a request's charges must be remembered for it to be denied here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    All,
    Any,
}

/// When Redis was asked, and the sum of the versions of the counters then.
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

    /// Whether any entry may be live. Usually none is, and then requests skip the table.
    pub(super) fn may_know_any(&self) -> bool {
        let until = self.until.load(SeqCst);
        until > 0 && self.clock.steady_ms() < until
    }

    /// What is remembered of each charge, if that denies the request.
    pub(super) fn recall<'a>(
        &self,
        charges: impl Iterator<Item = &'a Charge>,
        need: Need,
    ) -> Option<SmallVec<[Option<Reading>; 1]>> {
        let now = self.clock.steady_ms();
        let mut must_renew = false;
        let readings: SmallVec<_> =
            charges.map(|charge| self.look_up(charge, now, &mut must_renew)).collect();
        let is_enough = need == Need::Any || readings.iter().all(Option::is_some);
        let denies = readings.iter().flatten().any(|reading: &Reading| !reading.fits());
        (is_enough && denies && !must_renew).then_some(readings)
    }

    /// What is remembered of a request's only charge, if that denies it.
    pub(super) fn recall_one(&self, charge: &Charge) -> Option<Reading> {
        let until = Some(self.until.load(SeqCst)).filter(|until| *until > 0)?;
        let now = Some(self.clock.steady_ms()).filter(|now| *now < until)?;
        let mut must_renew = false;
        self.look_up(charge, now, &mut must_renew).filter(|reading| !reading.fits() && !must_renew)
    }

    fn look_up(&self, charge: &Charge, now: u64, must_renew: &mut bool) -> Option<Reading> {
        self.table.lock(charge.asker()).update(charge.asker(), |entry| {
            if !entry.holds_at(now) || !entry.charge.equals(charge) {
                return None;
            }
            if now >= entry.renew {
                *must_renew = true;
                entry.renew = u64::MAX;
            }
            Some(entry.reading.aged(now - entry.heard))
        })?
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
            // An admission outdates what was remembered. Entries that have ended can stay, unless a
            // manual clock could be set back into their time.
            if asked.at < self.until.load(SeqCst) || self.clock.manual_ms().is_some() {
                charges.for_each(|charge| self.table.lock(charge.asker()).remove(charge.asker()));
            }
            return;
        }
        // Under a manual clock Redis decided at the time of asking, whatever the clock says by now.
        let heard = if self.clock.manual_ms().is_some() { asked.at } else { self.clock.steady_ms() };
        for (charge, &reading) in charges.clone().zip(&answer.readings) {
            // A slot can be freed at any moment, on any instance.
            if charge.quota().is_concurrent() {
                continue;
            }
            let changes = [reading.reset, reading.blocked].into_iter().filter(|&wait| wait > 0);
            let until = asked.at + changes.fold(LONGEST_MS, u64::min);
            let entry =
                Remembered { charge: charge.clone(), reading, heard, until, renew: asked.at + RENEW_MS };
            self.until.fetch_max(until, SeqCst);
            let mut shard = self.table.lock(charge.asker());
            if self.version(charges.clone()) == asked.version {
                shard.insert(charge.asker(), entry);
            }
        }
    }

    pub(super) fn forget(&self, charge: &Charge) {
        self.versions[charge.counter.shard(VERSIONS)].fetch_add(1, SeqCst);
        self.table.lock(charge.asker()).remove(charge.asker());
    }

    fn version<'a>(&self, charges: impl Iterator<Item = &'a Charge>) -> u64 {
        charges.map(|charge| self.versions[charge.counter.shard(VERSIONS)].load(SeqCst)).sum()
    }
}
