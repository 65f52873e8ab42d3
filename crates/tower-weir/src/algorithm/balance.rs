//! How a billing period stands. A charge takes from its limit, then from credits, and then from overage.

use super::reading::Reading;
use crate::model::{Bounds, MAX_UNITS, Quota};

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
