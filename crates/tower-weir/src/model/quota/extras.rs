//! What a billing period admits beyond its limit: credits, and then overage.

use std::fmt;

use super::rate::{MAX_UNITS, Quota};
use crate::model::error::ConfigError;

/// Stands for an overage without end. No count comes near it, and Lua still adds to it exactly.
const ENDLESS: u64 = 10 * MAX_UNITS;

/// An override keeps what it does not name, so 0 differs from nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extras {
    credits: u64,
    spent: u64,
    overage: u64,
    names_credits: bool,
    names_overage: bool,
}

impl Extras {
    pub(super) const NONE: Self =
        Self { credits: 0, spent: 0, overage: 0, names_credits: false, names_overage: false };

    /// These, with what they do not name from the `other`.
    pub(super) fn or(self, other: Self) -> Self {
        let Self { credits, names_credits, .. } = if self.names_credits { self } else { other };
        let Self { overage, names_overage, .. } = if self.names_overage { self } else { other };
        Self { credits, spent: self.spent.max(other.spent), overage, names_credits, names_overage }
    }

    pub(super) fn stricter(self, other: Self) -> Self {
        Self {
            credits: self.credits.min(other.credits),
            overage: self.overage.min(other.overage),
            ..self.or(other)
        }
    }

    pub(super) fn local_part(self, instances: u64) -> Self {
        let credits = self.spent + self.credits.saturating_sub(self.spent).div_ceil(instances);
        let overage = if self.overage == ENDLESS { ENDLESS } else { self.overage.div_ceil(instances) };
        Self { credits, overage, ..self }
    }
}

impl Quota {
    /// Lets a billing period that has used up its limit go on with prepaid `credits`, which never expire.
    ///
    /// Give all that the customer has ever bought. The store keeps only how many were spent, so a top-up is a higher
    /// number here, and cannot be applied twice.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # use tower_weir::{Charge, Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// # let (start, end) = (SystemTime::now(), SystemTime::now() + Duration::from_secs(30 * 86_400));
    /// let plan = Quota::between(1000, start, end)?.with_credits(500)?.with_overage(2000)?;
    /// let charge = Charge::new(&Limit::new("tokens", plan), &Key::id("acme")).cost(1600);
    ///
    /// let usage = &Limiter::in_memory().record([charge]).await?[0];
    /// assert_eq!((usage.used(), usage.credits(), usage.overage()), (1100, 0, 100));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the quota is no billing period, or the number is over 10<sup>14</sup>.
    pub fn with_credits(self, credits: u64) -> Result<Self, ConfigError> {
        self.with_extras(Extras {
            credits: in_range("credits", credits)?,
            names_credits: true,
            ..self.extras
        })
    }

    /// Says that so many credits are gone, to a store that has not seen as many spent. Save [`Usage::credits_spent`](crate::Usage::credits_spent) with each
    /// invoice and give it here, and a store that loses its data gives back only those that were spent since.
    ///
    /// # Errors
    ///
    /// As for [`with_credits`](Self::with_credits).
    pub fn with_credits_spent(self, spent: u64) -> Result<Self, ConfigError> {
        self.with_extras(Extras { spent: in_range("spent credits", spent)?, ..self.extras })
    }

    /// Admits so many more `units` in each billing period, once its limit and any credits are used up. `u64::MAX` admits
    /// everything, and still counts it.
    ///
    /// # Errors
    ///
    /// As for [`with_credits`](Self::with_credits).
    pub fn with_overage(self, units: u64) -> Result<Self, ConfigError> {
        let overage = if units == u64::MAX { ENDLESS } else { in_range("units of overage", units)? };
        self.with_extras(Extras { overage, names_overage: true, ..self.extras })
    }

    /// All the credits that were ever bought.
    pub const fn credits(&self) -> u64 {
        self.extras.credits
    }

    /// The units that each period admits past its limit; `u64::MAX` if unlimited.
    pub const fn overage(&self) -> u64 {
        if self.extras.overage == ENDLESS { u64::MAX } else { self.extras.overage }
    }

    /// The least that the store takes as the credits spent.
    pub(crate) const fn credits_spent(&self) -> u64 {
        self.extras.spent
    }

    pub(crate) const fn has_extras(&self) -> bool {
        self.extras.credits > 0 || self.extras.overage > 0
    }

    pub(crate) const fn without_extras(self) -> Self {
        Self { extras: Extras::NONE, ..self }
    }

    /// The most that counts as used without being debt.
    pub(crate) const fn ceiling(&self) -> u64 {
        self.burst + self.extras.overage
    }

    /// The most that an idle key admits at once.
    pub(crate) const fn capacity(&self) -> u64 {
        self.ceiling() + self.extras.credits
    }

    fn with_extras(self, extras: Extras) -> Result<Self, ConfigError> {
        if self.is_unlimited() && extras.overage > 0 {
            return Err(ConfigError::new(
                "an unlimited quota counts nothing, so it has no overage; to count without a limit, give an unlimited overage to a billing period",
            ));
        }
        if self.is_unlimited() {
            return Ok(self);
        }
        if !self.is_billing_period() {
            return Err(ConfigError::new(format!(
                "credits and overage need a billing period, and \"{self}\" is none; write a rate such as \"1000/month\" or \
                 \"1000/day in UTC\", or use `Quota::between`"
            )));
        }
        Ok(Self { extras, ..self })
    }
}

fn in_range(what: &str, units: u64) -> Result<u64, ConfigError> {
    match units {
        ..=MAX_UNITS => Ok(units),
        _ => Err(ConfigError::new(format!(
            "{units} {what} are out of range; use 0 to 10^14, or an unlimited overage"
        ))),
    }
}

/// As they end a rate.
impl fmt::Display for Extras {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.names_credits {
            write!(f, " credits {}", self.credits)?;
        }
        if self.spent > 0 {
            write!(f, " spent {}", self.spent)?;
        }
        match self.overage {
            _ if !self.names_overage => Ok(()),
            ENDLESS => f.write_str(" overage unlimited"),
            units => write!(f, " overage {units}"),
        }
    }
}
