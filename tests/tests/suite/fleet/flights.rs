//! The requests in flight on one key, and rule 5.

use tower_weir::{Allowed, DecidedBy, Denied, Permit, Usage};

use super::{judge::Verdict, schedule::SLOTS};

#[derive(Default)]
pub struct Flights {
    flights: Vec<Flight>,
    /// An acquire may have been granted to nobody. That is mended once its share is empty.
    has_doubts: bool,
    /// An instance has died that could not reach Redis.
    has_dead_share: bool,
}

struct Flight {
    at: usize,
    cost: u64,
    is_in_redis: bool,
    _permit: Permit,
}

impl Flights {
    /// `is_calm` says that no instance owed Redis anything when the request was made.
    pub fn told(&mut self, at: usize, told: &Result<Allowed, Denied>, is_calm: bool) -> Verdict {
        self.has_doubts |= told.as_ref().map_or_else(Denied::is_in_doubt, Allowed::is_in_doubt);
        let is_slots = |usage: &&Usage| usage.limit().name() == "slots";
        let (usage, is_admitted) = match told {
            Ok(allowed) => (allowed.usages().find(is_slots).ok_or("rule 5: no slot was taken")?, true),
            Err(denied) => match denied.violated().find(is_slots) {
                Some(usage) => (usage, false),
                None => return Ok(()),
            },
        };
        let (cost, is_in_redis) = (usage.cost(), usage.decided_by() == DecidedBy::Redis);
        let known = self.sum(|flight| if is_in_redis { flight.is_in_redis } else { flight.at == at });
        if is_admitted && known + cost > SLOTS {
            return Err(format!("rule 5: {:?} gave {cost} slots beside {known}", usage.decided_by()));
        }
        let own = self.sum(|flight| usage.tenant().is_some() && flight.at % 2 == at % 2);
        let is_due = SLOTS.checked_sub(self.sum(|_| true) + cost).is_some_and(|spare| own <= 4 * spare);
        if is_admitted && is_in_redis && is_calm && self.sum(|flight| !flight.is_in_redis) == 0 && !is_due {
            return Err(format!("rule 5: {cost} slots went to a tenant that has {own}"));
        }
        if !is_admitted && is_calm && self.is_exact() && is_due {
            return Err(format!("rule 2: {cost} slots were refused beside {}", self.sum(|_| true)));
        }
        let flight = |allowed: &Allowed| Flight { at, cost, is_in_redis, _permit: allowed.permit() };
        self.flights.extend(told.as_ref().ok().map(flight));
        Ok(())
    }

    pub fn may_have_asked(&mut self) {
        self.has_doubts = true;
    }

    pub fn is_exact(&self) -> bool {
        !self.has_doubts && !self.has_dead_share
    }

    pub fn end_all(&mut self) {
        self.flights.clear();
    }

    pub fn end_one(&mut self, which: usize) {
        if !self.flights.is_empty() {
            self.flights.swap_remove(which % self.flights.len());
        }
    }

    /// The instance owes Redis nothing any more.
    pub fn flushed(&mut self, at: usize) {
        self.flights.iter_mut().filter(|flight| flight.at == at).for_each(|flight| flight.is_in_redis = true);
    }

    /// No instance owes Redis anything.
    pub fn calmed(&mut self) {
        self.has_doubts &= !self.flights.is_empty();
    }

    pub fn stopping(&mut self, at: usize, owes: bool) {
        self.has_dead_share |= owes;
        self.flights.retain(|flight| flight.at != at);
    }

    /// Judges what Redis holds after every request has ended.
    pub fn final_count(&self, used: u64) -> Verdict {
        if used == 0 || self.has_dead_share {
            Ok(())
        } else {
            Err(format!("rule 5: {used} slots stay taken"))
        }
    }

    fn sum(&self, counts: impl Fn(&Flight) -> bool) -> u64 {
        self.flights.iter().filter(|flight| counts(flight)).map(|flight| flight.cost).sum()
    }
}
