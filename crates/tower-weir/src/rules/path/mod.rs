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
    /// An owner's patterns are added together.
    patterns: Vec<Owned>,
}

#[derive(Debug)]
struct Owned {
    owner: usize,
    pattern: Pattern,
}

#[derive(Clone, Copy)]
pub(super) struct PatternId(usize);

pub(super) struct Hit {
    pub(super) owner: usize,
    pub(super) pattern: PatternId,
    pub(super) in_every_reading: bool,
}

/// A pattern that matches one reading of a path. The fields are in the order to sort by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Sighting {
    owner: usize,
    reading: usize,
    pattern: usize,
}

impl Paths {
    pub(super) fn add(&mut self, owner: usize, pattern: &Pattern) {
        self.as_sent.insert(&pattern.as_sent, self.patterns.len());
        self.normal.insert(&pattern.normal, self.patterns.len());
        self.patterns.push(Owned { owner, pattern: pattern.clone() });
    }

    pub(super) fn text(&self, pattern: PatternId) -> &str {
        &self.pattern(pattern).text
    }

    pub(super) fn pattern(&self, pattern: PatternId) -> &Pattern {
        &self.patterns[pattern.0].pattern
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().map(|owned| owned.pattern.text.as_str())
    }

    /// One hit for each owner that `path` matches, in the order of the owners.
    pub(super) fn find(&self, path: &str) -> SmallVec<[Hit; 4]> {
        if self.patterns.is_empty() {
            return SmallVec::new();
        }
        let (normal, as_sent) = (normal::readings(path), normal::as_sent(path));
        let readings =
            normal.iter().map(|reading| (&self.normal, &**reading)).chain([(&self.as_sent, &*as_sent)]);
        let mut sightings = SmallVec::<[Sighting; 8]>::new();
        for (reading, (trie, path)) in readings.enumerate() {
            trie.find(path, &mut |pattern| {
                sightings.push(Sighting { owner: self.patterns[pattern].owner, reading, pattern });
            });
        }
        sightings.sort_unstable();
        let hit = |sightings: &[Sighting]| Hit {
            owner: sightings[0].owner,
            // The normal form is the first reading. It names the pattern, so that spelling a path in
            // another way does not change its key.
            pattern: PatternId(sightings[0].pattern),
            in_every_reading: sightings.chunk_by(|a, b| a.reading == b.reading).count() == normal.len() + 1,
        };
        sightings.chunk_by(|a, b| a.owner == b.owner).map(hit).collect()
    }
}

/// Whether every reading of `path` ends in a dot and one of these `extensions`, which are in lower case.
pub(super) fn has_extension(path: &str, extensions: &[String]) -> bool {
    let ends_so = |path: &str| {
        path.rsplit_once('.')
            .is_some_and(|(_, end)| extensions.iter().any(|known| known.eq_ignore_ascii_case(end)))
    };
    ends_so(path) && normal::readings(path).iter().all(|reading| ends_so(reading))
}
