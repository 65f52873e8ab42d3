//! Path patterns that may overlap.
//!
//! Upstreams disagree on what a path means, so each path is matched in every reading of it. A limit
//! applies if any reading matches; an exemption or a replacement only if all do.

mod normal;
mod pattern;
mod trie;

use std::{collections::HashSet, sync::Arc};

use http::{Method, request::Parts};
use smallvec::SmallVec;

pub(crate) use self::pattern::Pattern;
use self::{pattern::Segment, trie::Trie};
use crate::{extract::Nesting, model::ConfigError};

/// Each can take a kilobyte.
const MAX_SEGMENTS: usize = 200_000;

/// Patterns, each of which belongs to an owner: a rule, say.
#[derive(Debug, Default)]
pub(super) struct Paths {
    as_sent: Trie,
    normal: Trie,
    /// An owner's patterns are added together.
    patterns: Vec<Owned>,
    /// The patterns of the latest owner.
    shapes: HashSet<Vec<Segment>>,
    segments: usize,
}

#[derive(Debug)]
struct Owned {
    owner: usize,
    pattern: Arc<Pattern>,
    /// The entry is for `/api`, and the pattern is `/api/{*rest}`.
    is_stem: bool,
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
    /// Only some servers would route the path to the pattern, so this can bring a limit, and never lift one.
    is_near: bool,
    reading: usize,
    pattern: usize,
}

impl Paths {
    pub(super) fn add(&mut self, owner: usize, pattern: Pattern) -> Result<(), ConfigError> {
        self.segments += pattern.as_sent.len();
        if self.segments > MAX_SEGMENTS {
            return Err(ConfigError::new(format!(
                "the paths have over {MAX_SEGMENTS} segments in all; join some with {{name}} or {{*rest}}"
            )));
        }
        if self.patterns.last().is_some_and(|last| last.owner != owner) {
            self.shapes = HashSet::new();
        }
        // Each that is the same as an earlier one would only slow every search.
        if !self.shapes.insert(pattern.as_sent.clone()) {
            return Ok(());
        }
        let pattern = Arc::new(pattern);
        let id = self.patterns.len();
        self.as_sent.insert(&pattern.as_sent, id)?;
        self.normal.insert(&pattern.normal, id)?;
        self.patterns.push(Owned { owner, pattern: pattern.clone(), is_stem: false });
        if let Some(stem) = pattern.stem() {
            self.normal.insert(&stem, id + 1)?;
            self.patterns.push(Owned { owner, pattern, is_stem: true });
        }
        Ok(())
    }

    pub(super) fn text(&self, pattern: PatternId) -> &str {
        &self.pattern(pattern).text
    }

    pub(super) fn pattern(&self, pattern: PatternId) -> &Pattern {
        &self.patterns[pattern.0].pattern
    }

    /// Each pattern, with its owner.
    pub(super) fn all(&self) -> impl Iterator<Item = (usize, &Pattern)> {
        self.patterns.iter().filter(|owned| !owned.is_stem).map(|owned| (owned.owner, &*owned.pattern))
    }

    /// A pattern that matches every path that `other` does.
    pub(super) fn including(&self, other: &Pattern) -> Option<&str> {
        let whole = |path: &String| self.find_path(path, None).into_iter().find(|hit| hit.in_every_reading);
        let hits: Vec<Hit> = other.samples().iter().map(whole).collect::<Option<_>>()?;
        hits.last().map(|hit| self.text(hit.pattern))
    }

    /// One hit for each owner that the request's path matches, in the order of the owners. Inside a nested router, a
    /// pattern may have that router's prefix or not.
    #[inline]
    pub(super) fn find(&self, request: &Parts) -> SmallVec<[Hit; 4]> {
        if self.patterns.is_empty() {
            return SmallVec::new();
        }
        let mut hits = self.find_path(request.uri.path(), Some(&request.method));
        if let Some(nesting) = Nesting::of(request) {
            // A pattern that matches the prefix only by chance, as `/{language}/about` can, lifts no limit.
            hits.extend(self.find_path(nesting.whole_path, Some(&request.method)).into_iter().map(|hit| {
                Hit {
                    in_every_reading: hit.in_every_reading && nesting.is_start_of(self.text(hit.pattern)),
                    ..hit
                }
            }));
            hits.sort_by_key(|hit| (hit.owner, !hit.in_every_reading));
            hits.dedup_by_key(|hit| hit.owner);
        }
        hits
    }

    fn find_path(&self, path: &str, method: Option<&Method>) -> SmallVec<[Hit; 4]> {
        let (normal, as_sent) = (normal::readings(path), normal::as_sent(path));
        let mut sightings = SmallVec::<[Sighting; 8]>::new();
        let mut look = |trie: &Trie, path: &str, reading: usize, is_near: bool| {
            trie.find(path, &mut |pattern| {
                let Owned { owner, is_stem, .. } = self.patterns[pattern];
                sightings.push(Sighting { owner, is_near: is_near || is_stem, reading, pattern });
            });
        };
        for (reading, path) in normal.iter().enumerate() {
            look(&self.normal, path, reading, false);
            if let Some(path) = method.and_then(|method| normal::without_format(path, method)) {
                look(&self.normal, path, reading, true);
            }
        }
        look(&self.as_sent, &as_sent, normal.len(), false);
        sightings.sort_unstable();
        let hit = |sightings: &[Sighting]| {
            let whole = &sightings[..sightings.partition_point(|sighting| !sighting.is_near)];
            Hit {
                owner: sightings[0].owner,
                // The normal form is the first reading. It names the pattern, so that spelling a path in
                // another way does not change its key.
                pattern: PatternId(sightings[0].pattern),
                in_every_reading: whole.chunk_by(|a, b| a.reading == b.reading).count() == normal.len() + 1,
            }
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
