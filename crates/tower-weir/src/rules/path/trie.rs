//! Finds every pattern that matches a path, in a time that does not grow with those that do not.

use foldhash::HashMap;

use super::pattern::Segment;

#[derive(Debug, Default)]
pub(super) struct Trie {
    literals: HashMap<String, Trie>,
    parameters: Vec<Parameter>,
    /// The patterns that take the rest of the path after a prefix.
    rests: Vec<(String, usize)>,
    /// The patterns that end here.
    ends: Vec<usize>,
}

/// A segment that has any text between a prefix and a suffix.
#[derive(Debug)]
struct Parameter {
    prefix: String,
    suffix: String,
    next: Trie,
}

impl Trie {
    pub(super) fn insert(&mut self, segments: &[Segment], id: usize) {
        let Some((segment, after)) = segments.split_first() else { return self.ends.push(id) };
        match segment {
            Segment::Literal(text) => self.literals.entry(text.clone()).or_default().insert(after, id),
            Segment::Rest(prefix) => self.rests.push((prefix.clone(), id)),
            Segment::One(prefix, suffix) => {
                let known = self
                    .parameters
                    .iter()
                    .position(|known| (&known.prefix, &known.suffix) == (prefix, suffix));
                let index = known.unwrap_or_else(|| {
                    let next = Self::default();
                    self.parameters.push(Parameter { prefix: prefix.clone(), suffix: suffix.clone(), next });
                    self.parameters.len() - 1
                });
                self.parameters[index].next.insert(after, id);
            }
        }
    }

    /// `path` is what is left to match, from its slash on.
    pub(super) fn find(&self, path: &str, found: &mut impl FnMut(usize)) {
        if path.is_empty() {
            return self.ends.iter().copied().for_each(found);
        }
        let Some(rest) = path.strip_prefix('/') else { return };
        for (prefix, id) in &self.rests {
            if rest.len() > prefix.len() && rest.starts_with(prefix) {
                found(*id);
            }
        }
        let (segment, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if let Some(next) = self.literals.get(segment) {
            next.find(after, found);
        }
        // axum routes `/users//export` to `/users/{id}/export`: only the last segment must be filled.
        let least = usize::from(after.is_empty());
        for Parameter { prefix, suffix, next } in &self.parameters {
            if segment.len() >= prefix.len() + least + suffix.len()
                && segment.starts_with(prefix)
                && segment.ends_with(suffix)
            {
                next.find(after, found);
            }
        }
    }
}
