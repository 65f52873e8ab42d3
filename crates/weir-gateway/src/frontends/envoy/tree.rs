//! One domain's limits, and which of them a descriptor has.

use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};
use serde_json::Map;
use tower_weir::{Key, Limit};
use wildcard::Wildcard;

use super::{
    key::{DescriptorKey, Secrecy, Value},
    unit::Unit,
};

#[derive(Default)]
pub(super) struct Node {
    pub(super) rule: Option<Rule>,
    /// Whether the values that lead here are stored only as hashes, if the file says so.
    pub(super) is_secret: Option<bool>,
    /// The nodes below it, by their key.
    pub(super) children: HashMap<String, Children>,
}

/// The nodes that have one key, in the order in which they are tried.
#[derive(Default)]
pub(super) struct Children {
    pub(super) exact: HashMap<String, Node>,
    pub(super) wildcards: Vec<(Pattern, Node)>,
    /// The wildcards' texts, to find one that stands twice.
    pub(super) patterns: HashSet<String>,
    pub(super) any: Option<Node>,
    /// Whether any is secret. So then are those that do not say.
    pub(super) has_secret: bool,
    /// The values that the file fixes, by their hashes.
    by_hash: OnceLock<HashMap<Key, String>>,
}

pub(super) struct Pattern {
    pub(super) text: String,
    pub(super) wildcard: Wildcard<'static>,
    /// All the values that match share one counter.
    pub(super) is_shared: bool,
}

#[derive(Clone)]
pub(super) struct Rule {
    /// Its name has the domain and the keys, and no value. So no value becomes a label of a metric.
    pub(super) limit: Limit,
    /// The unit and its multiplier, as the file has them.
    pub(super) period: Option<(Unit, u32)>,
    pub(super) name: String,
    pub(super) replaces: Vec<String>,
    pub(super) counts_denied: bool,
    pub(super) is_shadow: bool,
    pub(super) is_quota: bool,
    pub(super) metadata: Map<String, serde_json::Value>,
}

impl Node {
    /// The rule of the node that the last of the `entries` reaches, and the key of its counter.
    pub(super) fn find(&self, entries: &[(&str, Value<'_>)]) -> Option<(&Rule, DescriptorKey)> {
        let mut node = self;
        let mut parts = Vec::new();
        for &(key, value) in entries {
            let children = node.children.get(key)?;
            let (child, fixed) = children.find(value)?;
            let secrecy = match child.is_secret {
                Some(false) => Secrecy::Readable,
                _ if children.has_secret => Secrecy::Credential,
                _ if fixed.is_some() => Secrecy::Readable,
                _ => Secrecy::of_key(key),
            };
            parts.push((fixed.map_or(value, Value::Plain), secrecy));
            node = child;
        }
        Some((node.rule.as_ref()?, DescriptorKey::new(&parts)))
    }
}

impl Children {
    /// The node that `value` leads to. If the file fixes the text that it is counted under, that comes with it.
    fn find(&self, value: Value<'_>) -> Option<(&Node, Option<&str>)> {
        let text = match value {
            Value::Plain(text) => Some(text),
            Value::Hashed(hash) => self.by_hash().get(hash).map(String::as_str),
        };
        let Some(text) = text else {
            // Which node an unknown value matched cannot be told, so the most general one stands for it.
            let unshared = self.wildcards.iter().find(|(pattern, _)| !pattern.is_shared);
            return Some((self.any.as_ref().or(unshared.map(|(_, node)| node))?, None));
        };
        if let Some((text, node)) = self.exact.get_key_value(text) {
            return Some((node, Some(text)));
        }
        match self.wildcards.iter().find(|(pattern, _)| pattern.wildcard.is_match(text.as_bytes())) {
            Some((pattern, node)) => Some((node, pattern.is_shared.then_some(&pattern.text))),
            None => Some((self.any.as_ref()?, None)),
        }
    }

    fn by_hash(&self) -> &HashMap<Key, String> {
        let texts = || self.exact.keys().chain(&self.patterns);
        self.by_hash.get_or_init(|| texts().map(|text| (Key::secret(text), text.clone())).collect())
    }
}

/// The name of the limits that these `parts` lead to: a domain, and then keys.
pub(super) fn limit_name(parts: &[String]) -> String {
    Vec::from_iter(parts.iter().map(|part| part.replace('%', "%25").replace('/', "%2F"))).join("/")
}

/// The name of the limits that a domain's descriptors bring themselves.
pub(super) fn own_limit_name(domain: &str) -> String {
    limit_name(&[domain.to_owned(), String::new()])
}
