//! What a billing period admits beyond its limit: credits, and then overage.

use std::fmt;

/// Stands for an overage without end. No count comes near it, and Lua still adds to it exactly.
pub(super) const ENDLESS: u64 = 1_000_000_000_000_000;

/// An override keeps what it does not name, so 0 differs from nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extras {
    pub(super) credits: u64,
    pub(super) spent: u64,
    pub(super) overage: u64,
    pub(super) names_credits: bool,
    pub(super) names_overage: bool,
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

/// Writes the clauses that end a rate, such as ` credits 500`.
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
