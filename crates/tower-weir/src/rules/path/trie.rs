//! Finds every pattern that matches a path, in a time that does not grow with those that do not.

use foldhash::HashMap;

use super::pattern::Segment;
use crate::model::ConfigError;

/// A request tries each of those that stand at one place in a path.
const MAX_FORMS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Trie {
    literals: HashMap<String, Trie>,
    /// The segments that have any text between a prefix and a suffix.
    parameters: Vec<((String, String), Trie)>,
    /// The patterns that take the rest of the path after a prefix.
    rests: Vec<(String, Vec<usize>)>,
    /// The patterns that end here.
    ends: Vec<usize>,
}

impl Trie {
    pub(super) fn insert(&mut self, segments: &[Segment], id: usize) -> Result<(), ConfigError> {
        match segments {
            [] => self.ends.push(id),
            [Segment::Literal(text), after @ ..] => {
                self.literals.entry(text.clone()).or_default().insert(after, id)?
            }
            [Segment::Rest(prefix), ..] => form(&mut self.rests, prefix.clone())?.push(id),
            [Segment::One(prefix, suffix), after @ ..] => {
                form(&mut self.parameters, (prefix.clone(), suffix.clone()))?.insert(after, id)?;
            }
        }
        Ok(())
    }

    /// `path` is what is left to match, from its slash on.
    pub(super) fn find(&self, path: &str, found: &mut impl FnMut(usize)) {
        if path.is_empty() {
            return self.ends.iter().copied().for_each(found);
        }
        let Some(rest) = path.strip_prefix('/') else { return };
        for (prefix, ids) in &self.rests {
            if rest.len() > prefix.len() && rest.starts_with(prefix) {
                ids.iter().copied().for_each(&mut *found);
            }
        }
        let (segment, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        if let Some(next) = self.literals.get(segment) {
            next.find(after, found);
        }
        // axum routes `/users//export` to `/users/{id}/export`: only the last segment must be filled.
        let min_length = usize::from(after.is_empty());
        for ((prefix, suffix), next) in &self.parameters {
            if segment.len() >= prefix.len() + min_length + suffix.len()
                && segment.starts_with(prefix)
                && segment.ends_with(suffix)
            {
                next.find(after, found);
            }
        }
    }
}

/// The entry for the text around a parameter, which is added if it is new.
fn form<K: PartialEq, V: Default>(forms: &mut Vec<(K, V)>, text: K) -> Result<&mut V, ConfigError> {
    let index = forms.iter().position(|(known, _)| *known == text).unwrap_or(forms.len());
    if index == MAX_FORMS {
        return Err(ConfigError::new(format!(
            "over {MAX_FORMS} paths differ in the text beside one parameter; write the whole segment as {{name}}"
        )));
    }
    if index == forms.len() {
        forms.push((text, V::default()));
    }
    Ok(&mut forms[index].1)
}
