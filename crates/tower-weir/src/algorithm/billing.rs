//! What a key has used of a bill, and when. It serves any window, so a change of plan guesses nothing.
//!
//! A window counts the spells that lie wholly inside it. The start of a window that is charged is pinned, and no spell
//! grows across a pin. So a window that was in force is exact, and any other errs only in the customer's favour.

use super::{
    meter::{LATEST, Meter, Taken},
    reading::Reading,
};
use crate::model::{Bounds, MAX_UNITS, Made, Quota, Window};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// Old spells are merged when there are more than this.
const MOST_SPELLS: usize = 80;

#[derive(Debug, Default)]
pub(crate) struct History {
    /// In the order of their first units.
    spells: Vec<Spell>,
    /// The latest is first.
    pins: [u64; 4],
    credits_spent: u64,
    /// The most that were ever spent. A quota's least that is no higher shows a refund since, and not a loss of data.
    credits_peak: u64,
    kept_until: u64,
}

/// Units that were used from one millisecond to another.
#[derive(Clone, Copy, Debug)]
struct Spell {
    first: u64,
    last: u64,
    units: u64,
    /// Whether the key was reset afterwards. Such units were spent, but do not count as used.
    is_reset: bool,
}

impl History {
    /// A history that had this `balance` in the window that began at `start`.
    pub(crate) fn with(balance: Balance, start: u64) -> Self {
        let spell = Spell { first: start, last: start, units: balance.used, is_reset: false };
        let credits_spent = balance.credits_spent;
        Self { spells: vec![spell], credits_spent, credits_peak: credits_spent, ..Self::default() }
    }

    /// How the window that holds `at` stands.
    pub(crate) fn balance(&self, at: u64, quota: &Quota) -> Balance {
        self.balance_in(quota.window(at), quota)
    }

    /// The units that were certainly spent in this `window`, resets or not.
    pub(super) fn spent(&self, window: Window) -> u64 {
        self.sum(window, |_| true)
    }

    /// Takes `units` that were `made` then or else `at` this time, whether or not they fit.
    pub(crate) fn record(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let (current, Made { first, last, .. }) = (quota.window(at), not_after(at, made));
        let window = quota.window(first);
        let before = self.balance_in(window, quota);
        let after = before.after(quota, units);
        (self.credits_spent, self.credits_peak) =
            (after.credits_spent, self.credits_peak.max(after.credits_spent));
        // A bill's end can be moved later, and its invoice is written after it.
        self.kept_until = self.kept_until.max(2 * current.end - current.start);
        if after.used == before.used {
            return;
        }
        if window != current {
            self.pin(window.end);
            self.pin(window.start);
        }
        self.pin(current.start);

        let spell = Spell { first, last, units: after.used - before.used, is_reset: false };
        let place = self.place_after(first);
        if let Some(earlier) = self.spells[..place].last_mut()
            && earlier.absorb(spell, MINUTE, &self.pins)
        {
            return;
        }
        self.spells.insert(place, spell);
        if self.spells.len() > MOST_SPELLS {
            self.tidy(at, quota.remembers_ms());
        }
    }

    /// Gives `units` back to the spell in which they were `made`. What that lacks comes off the window's earlier spells, and then
    /// its later ones.
    pub(crate) fn give_back(&mut self, at: u64, quota: &Quota, units: u64, made: Option<Made>) {
        let Made { first, last, credits } = not_after(at, made);
        let spent = self.credits_spent(quota);
        (self.credits_spent, self.credits_peak) =
            (spent.saturating_sub(credits), self.credits_peak.max(spent));
        let (window, place, mut left) =
            (quota.window(first), self.place_after(last), units.saturating_sub(credits));
        // A sum from an outage can hold the time, and yet start before other spells.
        let place = self.spells[..place]
            .iter()
            .rposition(|spell| spell.last >= last)
            .map_or(place, |index| index + 1);
        let (earlier, later) = self.spells.split_at_mut(place);
        let earlier = earlier.iter_mut().rev().take_while(|spell| spell.last >= window.start);
        for spell in earlier.chain(later.iter_mut().take_while(|spell| spell.first < window.end)) {
            let taken = left.min(spell.units);
            (spell.units, left) = (spell.units - taken, left - taken);
        }
        self.spells.retain(|spell| spell.units > 0);
    }

    pub(super) fn restart(&mut self) {
        self.spells.iter_mut().for_each(|spell| spell.is_reset = true);
    }

    pub(super) fn heap_size(&self) -> usize {
        size_of::<Self>() + self.spells.capacity() * size_of::<Spell>()
    }

    fn balance_in(&self, window: Window, quota: &Quota) -> Balance {
        let used = self.sum(window, |spell| !spell.is_reset);
        Balance { used, credits_spent: self.credits_spent(quota) }
    }

    fn credits_spent(&self, quota: &Quota) -> u64 {
        if quota.credits_spent() > self.credits_peak { quota.credits_spent() } else { self.credits_spent }
    }

    fn sum(&self, window: Window, counts: impl Fn(&Spell) -> bool) -> u64 {
        let since_start = self.spells.iter().rev().take_while(|spell| spell.first >= window.start);
        let inside = since_start.filter(|spell| spell.last < window.end && counts(spell));
        inside.fold(0, |sum, spell| (sum + spell.units).min(MAX_UNITS))
    }

    fn place_after(&self, time: u64) -> usize {
        self.spells.partition_point(|spell| spell.first <= time)
    }

    fn pin(&mut self, time: u64) {
        let place = self.pins.iter().position(|pin| *pin == time).unwrap_or(self.pins.len() - 1);
        self.pins[..=place].rotate_right(1);
        self.pins[0] = time;
    }

    /// Merges spells by UTC hours, days and spans of 30 days as they age, and drops those that are `keep` old.
    fn tidy(&mut self, at: u64, keep: u64) {
        self.spells.retain(|spell| at - spell.last < keep);
        self.spells.dedup_by(|later, earlier| {
            let grain = match at - later.last.max(earlier.last) {
                age if age < 10 * MINUTE => MINUTE,
                age if age < 12 * HOUR => HOUR,
                age if age < 35 * DAY => DAY,
                _ => 30 * DAY,
            };
            earlier.absorb(*later, grain, &self.pins)
        });
    }
}

fn not_after(at: u64, made: Option<Made>) -> Made {
    made.map_or(Made::at(at), |made| Made { first: made.first.min(at), last: made.last.min(at), ..made })
}

impl Spell {
    /// Takes in a `later` spell if the two are within one `grain` and no pin is between them, and says whether it did.
    fn absorb(&mut self, later: Self, grain: u64, pins: &[u64]) -> bool {
        let last = self.last.max(later.last);
        let can = self.is_reset == later.is_reset
            && self.first / grain == last / grain
            && !pins.iter().any(|pin| (self.first + 1..=last).contains(pin));
        if can {
            (self.last, self.units) = (last, (self.units + later.units).min(MAX_UNITS));
        }
        can
    }
}

impl Meter for History {
    fn is_idle(&self, at: u64, _period: u64) -> bool {
        self.credits_peak == 0 && at >= self.kept_until
    }

    fn used(&self, at: u64, quota: &Quota) -> u64 {
        self.balance(at, quota).used
    }

    fn wait(&self, at: u64, quota: &Quota, _target: u64) -> u64 {
        quota.window(at).end - at
    }

    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken {
        self.record(at, &quota, units, None);
        Taken { mark: at, delay: 0 }
    }

    fn refund(&mut self, at: u64, quota: Quota, units: u64, mark: u64) {
        self.give_back(at, &quota, units, (mark != LATEST).then(|| Made::at(mark)));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Balance {
    /// In the window, without what credits paid.
    pub(crate) used: u64,
    pub(crate) credits_spent: u64,
}

/// The times of a reading, in milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) at: u64,
    pub(crate) window_left: u64,
    pub(crate) blocked: u64,
}

impl Balance {
    pub(crate) fn of(reading: &Reading) -> Self {
        Self { used: reading.used, credits_spent: reading.credits_spent }
    }

    pub(crate) fn credits(self, quota: &Quota) -> u64 {
        quota.credits().saturating_sub(self.credits_spent)
    }

    /// What is left of the limit and the credits.
    pub(crate) fn remaining(self, quota: &Quota) -> u64 {
        quota.limit().saturating_sub(self.used) + self.credits(quota)
    }

    /// The same with the overage. Credits can be spent even by a key in debt.
    pub(crate) fn available(self, quota: &Quota) -> u64 {
        quota.ceiling().saturating_sub(self.used) + self.credits(quota)
    }

    /// The balance once `cost` is taken, whether or not it fits.
    pub(crate) fn after(self, quota: &Quota, cost: u64) -> Self {
        let paid = cost.saturating_sub(quota.limit().saturating_sub(self.used)).min(self.credits(quota));
        Self { used: (self.used + cost - paid).min(MAX_UNITS), credits_spent: self.credits_spent + paid }
    }

    /// How many credits a refund of `units` gives back, from a charge of `cost` that got this `reading`.
    pub(crate) fn credits_back(reading: &Reading, quota: &Quota, cost: u64, units: u64) -> u64 {
        let overage =
            reading.used.saturating_sub(quota.limit()).min(cost.saturating_sub(reading.credits_taken));
        units.saturating_sub(overage).min(reading.credits_taken)
    }

    /// What an operation shows that went from the balance `before` to this. If a `cost` is asked about, it has that one's wait.
    pub(crate) fn reading(self, before: Self, bounds: &Bounds, moment: Moment, cost: Option<u64>) -> Reading {
        let (quota, Moment { at, window_left, blocked }) = (&bounds.quota, moment);
        let [shown, before] =
            [self, before].map(|it| Self { used: it.used.min(bounds.most_used.unwrap_or(u64::MAX)), ..it });
        let (available, capacity) = (shown.available(quota), quota.ceiling() + shown.credits(quota));
        let is_in_debt = available == 0 && shown.used > quota.ceiling();
        let retry = match cost {
            None => 0,
            Some(cost) if cost > capacity || capacity == 0 => Reading::NEVER,
            Some(cost) if cost > available || is_in_debt => blocked.max(window_left),
            Some(_) => blocked,
        };
        Reading {
            remaining: if blocked > 0 { 0 } else { shown.remaining(quota) },
            used: shown.used,
            taken: shown.used.saturating_sub(before.used),
            reset: if blocked > 0 && available > 0 { blocked } else { blocked.max(window_left) },
            retry,
            blocked,
            mark: at,
            credits_spent: shown.credits_spent,
            credits_taken: shown.credits_spent.saturating_sub(before.credits_spent),
            ..Reading::default()
        }
    }
}
