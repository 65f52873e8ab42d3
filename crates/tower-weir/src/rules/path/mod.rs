//! Path patterns that may overlap.
//!
//! Upstreams disagree on what a path means, so each path is matched in every reading of it. A limit
//! applies if any reading matches; an exemption or a replacement only if all do.

mod normal;
mod pattern;
mod trie;

use smallvec::SmallVec;

pub(crate) use self::pattern::Pattern;
use self::trie::Trie;

/// Patterns, each of which belongs to an owner: a rule, say.
#[derive(Debug, Default)]
pub(super) struct Paths {
    as_sent: Trie,
    normal: Trie,
    /// Each pattern's owner and text. An owner's patterns are added together.
    patterns: Vec<(usize, String)>,
}

pub(super) struct Hit<'a> {
    pub(super) owner: usize,
    pub(super) pattern: &'a str,
    pub(super) in_every_reading: bool,
}

impl Paths {
    pub(super) fn add(&mut self, owner: usize, pattern: &Pattern) {
        self.as_sent.insert(&pattern.as_sent, self.patterns.len());
        self.normal.insert(&pattern.normal, self.patterns.len());
        self.patterns.push((owner, pattern.text.clone()));
    }

    /// One hit for each owner that `path` matches, in the order of the owners.
    pub(super) fn find(&self, path: &str) -> SmallVec<[Hit<'_>; 4]> {
        if self.patterns.is_empty() {
            return SmallVec::new();
        }
        // Each pattern that matched, with a bit for the reading. The highest is the path as sent.
        let mut matches = SmallVec::<[(usize, u16); 8]>::new();
        let mut bit = 1;
        for reading in normal::readings(path) {
            self.normal.find(&reading, &mut |id| matches.push((id, bit)));
            bit <<= 1;
        }
        self.as_sent.find(path, &mut |id| matches.push((id, bit)));
        let readings = bit * 2 - 1;
        // The normal form names the pattern, so that respelling a path does not change its key.
        matches.sort_unstable_by_key(|&(id, bit)| (self.patterns[id].0, bit, id));
        let by_owner = matches.chunk_by(|a, b| self.patterns[a.0].0 == self.patterns[b.0].0);
        let hit = |matches: &[(usize, u16)]| {
            let (owner, pattern) = &self.patterns[matches[0].0];
            let in_every_reading = matches.iter().fold(0, |bits, (_, bit)| bits | bit) == readings;
            Hit { owner: *owner, pattern, in_every_reading }
        };
        by_owner.map(hit).collect()
    }
}
