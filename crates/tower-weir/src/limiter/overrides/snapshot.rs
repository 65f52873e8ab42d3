//! The live overrides and the operators' blocks, as one instance last read them.

use std::{collections::HashMap, time::SystemTime};

use foldhash::fast::FixedState;

use crate::model::{Charge, Key, Quota, to_time};

/// An entry is deleted only this long after it has stopped mattering, so that every instance has seen it end.
pub(super) const KEPT_MS: u64 = 3_600_000;

/// A quota that one key has under one limit, for a time or until it is cleared. See
/// [`Limiter::set_override`](crate::Limiter::set_override).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Override {
    pub(crate) limit: String,
    pub(crate) key: Key,
    pub(crate) quota: Quota,
    pub(crate) ends_ms: Option<u64>,
    /// The permanent override that a timed one lies on top of.
    pub(crate) beneath: Option<Quota>,
}

impl Override {
    /// The limit's name.
    pub fn limit_name(&self) -> &str {
        &self.limit
    }

    /// The key.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The quota that the key has meanwhile.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// When it ends, if it does.
    pub fn ends(&self) -> Option<SystemTime> {
        self.ends_ms.map(to_time)
    }

    pub(crate) fn is_live(&self, now: u64) -> bool {
        self.ends_ms.is_none_or(|ends| now < ends)
    }

    /// This override if it has not ended, and then the one beneath it, if there is one.
    pub(crate) fn live_layers(&self, now: u64) -> impl Iterator<Item = Self> + use<> {
        let permanent =
            self.beneath.map(|quota| Self { quota, ends_ms: None, beneath: None, ..self.clone() });
        self.is_live(now).then(|| Self { beneath: None, ..self.clone() }).into_iter().chain(permanent)
    }

    /// Whether it has ended, and nothing that it admitted can still count.
    fn has_faded(&self, now: u64) -> bool {
        let lasts = self.quota.counts_for_ms().saturating_add(self.quota.period_ms());
        self.ends_ms.is_some_and(|ends| now >= ends.saturating_add(lasts))
    }

    pub(crate) fn is_forgotten(&self, now: u64) -> bool {
        self.beneath.is_none() && self.has_faded(now)
    }
}

/// One field of the stored hash.
#[derive(Clone)]
pub(crate) enum Entry {
    Quota(Override),
    Block(NamedBlock),
}

impl Entry {
    fn key(&self) -> &Key {
        match self {
            Self::Quota(Override { key, .. }) | Self::Block(NamedBlock { key, .. }) => key,
        }
    }

    /// Whether the two are stored in the same field.
    pub(super) fn replaces(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Quota(one), Self::Quota(other)) => (&one.limit, &one.key) == (&other.limit, &other.key),
            (Self::Block(one), Self::Block(other)) => (&one.limit, &one.key) == (&other.limit, &other.key),
            _ => false,
        }
    }

    pub(super) fn is_forgotten(&self, now: u64) -> bool {
        match self {
            Self::Quota(one) => one.is_forgotten(now),
            Self::Block(block) => now >= block.ends_ms,
        }
    }
}

#[derive(Default)]
pub(crate) struct Snapshot {
    /// A random token that every change replaces. A counter could come back to an old value after a restart.
    pub(crate) version: Option<String>,
    /// Only operators add keys, so the map needs no secret seed, and its order is the same in every process.
    by_key: HashMap<Key, Vec<Entry>, FixedState>,
}

impl Snapshot {
    pub(crate) fn new(version: Option<String>, entries: impl IntoIterator<Item = Entry>) -> Self {
        let mut by_key: HashMap<Key, Vec<Entry>, FixedState> = HashMap::default();
        for entry in entries {
            by_key.entry(entry.key().clone()).or_default().push(entry);
        }
        Self { version, by_key }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.by_key.values().flatten()
    }

    pub(crate) fn overrides(&self) -> impl Iterator<Item = &Override> {
        self.entries().filter_map(|entry| if let Entry::Quota(one) = entry { Some(one) } else { None })
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &NamedBlock> {
        self.entries().filter_map(|entry| if let Entry::Block(block) = entry { Some(block) } else { None })
    }

    pub(crate) fn block(&self, limit: &str, key: &Key) -> Option<&NamedBlock> {
        self.by_key.get(key)?.iter().find_map(|entry| match entry {
            Entry::Block(block) if block.limit == limit => Some(block),
            _ => None,
        })
    }

    pub(crate) fn find(&self, limit: &str, key: &Key) -> Option<&Override> {
        self.by_key.get(key)?.iter().find_map(|entry| match entry {
            Entry::Quota(one) if one.limit == limit => Some(one),
            _ => None,
        })
    }

    /// The charge under its key's override, if that changes it.
    pub(crate) fn apply(&self, charge: &Charge, now: impl FnOnce() -> u64) -> Option<Charge> {
        let found = self.find(charge.limit.name(), &charge.key)?;
        let now = now();
        let own = charge.quota();
        let under = |quota: Quota, usual: Quota| {
            charge.clone().with_known_quota(quota.in_place_of(usual).metered_as(own))
        };
        if found.is_live(now) {
            let beneath = found.beneath.filter(Quota::is_billing_period);
            return Some(under(found.quota, beneath.map_or(own, |beneath| beneath.in_place_of(own))));
        }
        let permanent = found.beneath.map(|quota| under(quota, own));
        let charge = permanent.as_ref().unwrap_or(charge);
        // A billing period counts all that was used.
        if found.has_faded(now) || charge.quota().is_billing_period() {
            return permanent;
        }
        // Usage that an override admitted does not become debt when the override ends. But a cost of 0 is denied only in
        // debt, so it must still see that the quota has been overspent.
        let max_debt = u64::from(charge.cost == 0 && charge.limit.debt_cap() != Some(0));
        Some(charge.clone().under(charge.limit.clone().max_debt(max_debt)))
    }
}

/// An operator's block. It belongs to the limit's name and the key, and not to a counter, so no change of quota ends it.
#[derive(Clone, Debug)]
pub(crate) struct NamedBlock {
    pub(crate) limit: String,
    pub(crate) key: Key,
    pub(crate) ends_ms: u64,
    /// A block that is lifted stays stored until its end. So one that is missing was lost, and can be put back.
    pub(crate) is_lifted: bool,
    /// The quotas whose counters were blocked with it. A reset must reach those, or going back to one would block again.
    pub(crate) counters: Vec<Quota>,
}

impl NamedBlock {
    /// How many milliseconds it still holds.
    pub(crate) fn left(&self, now: u64) -> u64 {
        if self.is_lifted { 0 } else { self.ends_ms.saturating_sub(now) }
    }
}
