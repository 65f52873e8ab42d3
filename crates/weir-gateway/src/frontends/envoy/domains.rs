//! All the domains, and their limits as the commands name them.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tower_weir::{Key, Limit, Quota, internal};

use super::{
    key::{DescriptorKey, Secrecy, StoredValues, Value},
    tree::{Node, Rule, own_limit_name},
};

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

#[derive(Default)]
pub(super) struct Domain {
    pub(super) root: Node,
    /// The file that first named it.
    pub(super) file: String,
    /// The keys whose secrecy it states, and whether each is secret at any place in it.
    pub(super) secret_keys: HashMap<String, bool>,
}

impl Domain {
    /// The key of a descriptor that brings its own limit. Its keys are the caller's, so they are part of it.
    pub(super) fn own_key(&self, entries: &[(&str, Value<'_>)]) -> DescriptorKey {
        let secrecy = |key: &str| match self.secret_keys.get(key) {
            Some(true) => Secrecy::Credential,
            _ if internal::names_a_credential(key) => Secrecy::Credential,
            Some(false) => Secrecy::Readable,
            None => Secrecy::of_key(key),
        };
        let parts = entries
            .iter()
            .flat_map(|&(key, value)| [(Value::Plain(key), Secrecy::Readable), (value, secrecy(key))]);
        DescriptorKey::new(&Vec::from_iter(parts))
    }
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

    /// The names of the domains, and of all their limits.
    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        let of_domains = self.trees.keys().flat_map(|domain| [domain.clone(), own_limit_name(domain)]);
        of_domains.chain(self.paths.keys().cloned())
    }

    pub(super) fn has_other_secrets_than(&self, old: &Self) -> bool {
        self.trees
            .iter()
            .any(|(name, new)| old.trees.get(name).is_some_and(|old| old.secret_keys != new.secret_keys))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.paths.contains_key(name)
    }

    /// The counter of the descriptor that has the keys of the limit `name`, and these `values`.
    pub(crate) fn counter(&self, name: &str, values: &[impl AsRef<str>]) -> Result<(Limit, Key), String> {
        let values = Vec::from_iter(values.iter().map(|value| Value::Plain(value.as_ref())));
        self.find(name, &values).map(|(rule, found)| (rule.limit.clone(), found.key))
    }

    /// The quota of a stored key. A hash of a value that the files do not name is taken to match the most general descriptor.
    pub(crate) fn quota_of(&self, name: &str, key: &Key) -> Option<Quota> {
        self.rule_of(name, key).map(|rule| rule.limit.quota())
    }

    pub(super) fn rule_of(&self, name: &str, key: &Key) -> Option<&Rule> {
        self.find(name, &StoredValues::of(key).values()).ok().map(|(rule, _)| rule)
    }

    pub(super) fn find(&self, name: &str, values: &[Value<'_>]) -> Result<(&Rule, DescriptorKey), String> {
        let (domain, keys) =
            self.paths.get(name).and_then(|path| path.parts.split_first()).ok_or("there is no such limit")?;
        if keys.len() != values.len() {
            return Err(format!("limit {name:?} is keyed by {keys:?}; give one value for each, in order"));
        }
        let entries = Vec::from_iter(keys.iter().map(String::as_str).zip(values.iter().copied()));
        let found = self.trees.get(domain).and_then(|domain| domain.root.find(&entries));
        found.ok_or_else(|| format!("no descriptor of limit {name:?} matches those values"))
    }
}
