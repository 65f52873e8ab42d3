//! The decisions of some span of time, and their text in Redis. `activity.lua` describes that text.

use std::{cmp::Reverse, collections::BTreeMap, ops::AddAssign};

/// A summary has so many limits, and so many keys. The script has the same number.
pub(super) const MAX_LINES: usize = 200;

/// How many requests had each result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
pub struct Totals {
    /// They were admitted.
    pub allowed: u64,
    /// They were refused.
    pub refused: u64,
    /// A limit in shadow would have refused them.
    pub shadow: u64,
}

impl AddAssign for Totals {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.allowed = self.allowed.saturating_add(other.allowed);
        self.refused = self.refused.saturating_add(other.refused);
        self.shadow = self.shadow.saturating_add(other.shadow);
    }
}

pub(super) type Lines = BTreeMap<String, Totals>;

#[derive(Clone, Default)]
pub(super) struct Summary {
    /// By the limit's stored name.
    pub(super) limits: Lines,
    /// By the limit's stored name, a space and the key.
    pub(super) keys: Lines,
}

impl Summary {
    pub(super) fn merge(&mut self, other: &Self) {
        for (own, other) in [(&mut self.limits, &other.limits), (&mut self.keys, &other.keys)] {
            for (name, totals) in other {
                *own.entry(name.clone()).or_default() += *totals;
            }
        }
        self.keep_most_refused();
    }

    pub(super) fn keep_most_refused(&mut self) {
        for lines in [&mut self.limits, &mut self.keys].into_iter().filter(|lines| lines.len() > MAX_LINES) {
            let mut all = Vec::from_iter(std::mem::take(lines));
            all.sort_by_key(|(_, totals)| Reverse((totals.refused, totals.allowed)));
            lines.extend(all.into_iter().take(MAX_LINES));
        }
    }

    /// Reads a bucket, unless it is left over from another time than this `start`.
    #[cfg(feature = "toml")]
    pub(super) fn from_bucket(text: &str, start: u64) -> Option<Self> {
        let (head, keys) = text.split_once("\n\n")?;
        let (stored_start, limits) = head.split_once('\n').unwrap_or((head, ""));
        (stored_start.parse() == Ok(start)).then(|| Self { limits: decode(limits), keys: decode(keys) })
    }
}

pub(super) fn encode(lines: &Lines) -> String {
    let line = |(name, Totals { allowed, refused, shadow }): (&String, &Totals)| {
        format!("{refused} {allowed} {shadow} {name}\n")
    };
    lines.iter().map(line).collect()
}

#[cfg(feature = "toml")]
fn decode(text: &str) -> Lines {
    let line = |line: &str| {
        let mut words = line.splitn(4, ' ');
        let mut number = || words.next()?.parse().ok();
        let totals = Totals { refused: number()?, allowed: number()?, shadow: number()? };
        Some((words.next()?.to_owned(), totals))
    };
    text.lines().filter_map(line).collect()
}
