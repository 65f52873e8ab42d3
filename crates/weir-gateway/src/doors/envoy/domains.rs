//! All the domains, and their limits as the commands name them.

use std::collections::BTreeMap;

use foldhash::HashMap;
use percent_encoding::percent_decode_str;
use tower_weir::{Key, Limit, Quota};

use super::tree::{Node, Rule};

#[derive(Default)]
pub(crate) struct Domains {
    pub(super) trees: HashMap<String, Domain>,
    /// By the name of their limits.
    pub(super) paths: BTreeMap<String, KeyPath>,
}

pub(super) struct KeyPath {
    /// The domain, and the keys that lead to the limits.
    pub(super) parts: Vec<String>,
    /// The limit that names the fewest values, and how many. It stands for a key whose values are not known.
    pub(super) general: (Limit, usize),
}

pub(super) struct Domain {
    pub(super) root: Node,
    /// The file that first named it.
    pub(super) file: String,
}

impl Domains {
    pub(super) fn add(&mut self, path: KeyPath) {
        let name = path.general.0.name();
        if self.paths.get(name).is_none_or(|known| path.general.1 < known.general.1) {
            self.paths.insert(name.to_owned(), path);
        }
    }

    pub(crate) fn limits(&self) -> impl Iterator<Item = Limit> {
        self.paths.values().map(|path| path.general.0.clone())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.paths.contains_key(name)
    }

    /// The counter of the descriptor that has the keys of the limit `name`, and these `values`.
    pub(crate) fn counter(&self, name: &str, values: &[impl AsRef<str>]) -> Result<(Limit, Key), String> {
        self.find(name, values).map(|(rule, key)| (rule.limit.clone(), key))
    }

    /// The quota of a stored key, unless that is so long that it was hashed.
    pub(crate) fn quota_of(&self, name: &str, key: &Key) -> Option<Quota> {
        self.rule_of(name, key).map(|rule| rule.limit.quota())
    }

    pub(super) fn rule_of(&self, name: &str, key: &Key) -> Option<&Rule> {
        let text = key.to_string();
        let parts = text.trim_matches(['(', ')']).split(',');
        let values: Vec<_> = parts
            .map(|part| Some(percent_decode_str(part.strip_prefix("id:")?).decode_utf8_lossy()))
            .collect::<Option<_>>()?;
        self.find(name, &values).ok().map(|(rule, _)| rule)
    }

    fn find(&self, name: &str, values: &[impl AsRef<str>]) -> Result<(&Rule, Key), String> {
        let (domain, keys) =
            self.paths.get(name).and_then(|path| path.parts.split_first()).ok_or("there is no such limit")?;
        if keys.len() != values.len() {
            return Err(format!("limit {name:?} is keyed by {keys:?}; give one value for each, in order"));
        }
        let found = self.trees.get(domain).and_then(|domain| domain.root.find(keys.iter().zip(values)));
        found.ok_or_else(|| format!("no descriptor of limit {name:?} matches those values"))
    }
}
