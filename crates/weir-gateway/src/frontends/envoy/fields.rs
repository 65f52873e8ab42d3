//! Reads YAML values, with errors that name their line.

use super::yaml::{Node, Value};

/// A line, and what is wrong there.
pub(super) type Problem = (usize, String);

/// The entries of a map, merges with `<<` included. A null value counts as none.
pub(super) struct Fields<'a> {
    pub(super) line: usize,
    /// Each key, its line, and its value.
    pub(super) entries: Vec<(&'a str, usize, &'a Node)>,
}

impl<'a> Fields<'a> {
    pub(super) fn of(node: &'a Node) -> Result<Self, Problem> {
        let Value::Map(items) = &node.value else {
            return Err((node.line, "expected keys with values, such as `key: remote_address`".to_owned()));
        };
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut seen = std::collections::HashSet::new();
        for [key, value] in items.as_chunks().0 {
            match (text(key)?, &value.value) {
                ("<<", Value::List(maps)) => merged.extend(maps),
                ("<<", _) => merged.push(value),
                (name, _) if !seen.insert(name) => {
                    return Err((key.line, format!("the key {name:?} stands twice; remove one")));
                }
                (name, _) => entries.push((name, key.line, &**value)),
            }
        }
        for map in merged {
            entries.extend(Self::of(map)?.entries.into_iter().filter(|(name, ..)| seen.insert(name)));
        }
        Ok(Self { line: node.line, entries })
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a Node> {
        self.entries
            .iter()
            .find(|(name, _, node)| *name == key && !matches!(node.value, Value::Null))
            .map(|(.., node)| *node)
    }

    /// The line of a key's value, or of the map if it lacks the key.
    pub(super) fn line_of(&self, key: &str) -> usize {
        self.get(key).map_or(self.line, |node| node.line)
    }

    /// An empty text is none.
    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>, Problem> {
        Ok(self.get(key).map(text).transpose()?.filter(|text| !text.is_empty()))
    }

    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>, Problem> {
        self.read(key, "true or false", flag)
    }

    pub(super) fn number<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>, Problem> {
        self.read(key, "a whole number from 0 to 4294967295", |text| text.replace('_', "").parse().ok())
    }

    pub(super) fn list(&self, key: &str) -> Result<impl Iterator<Item = &'a Node> + use<'a>, Problem> {
        let items = match self.get(key).map(|node| &node.value) {
            Some(Value::List(items)) => &items[..],
            None => &[],
            Some(_) => {
                return Err((
                    self.line_of(key),
                    format!("{key}: expected a list, with `- ` before each item"),
                ));
            }
        };
        Ok(items.iter().map(|item| &**item))
    }

    fn read<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        self.text(key)?
            .map(|text| read(text).ok_or_else(|| (self.line_of(key), format!("{key}: expected {expected}"))))
            .transpose()
    }
}

pub(super) fn flag(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn text(node: &Node) -> Result<&str, Problem> {
    match &node.value {
        Value::Text(text, _) => Ok(text),
        _ => Err((node.line, "expected plain text here".to_owned())),
    }
}
