//! One domain's limits, and which of them a descriptor has.

use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value};
use tower_weir::Limit;
use wildcard::Wildcard;

use super::{key::DescriptorKey, unit::Unit};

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
    pub(super) metadata: Map<String, Value>,
}

impl Node {
    /// The rule of the node that the last of the `entries` reaches, and the key of its counter.
    pub(super) fn find(&self, entries: &[(&str, impl AsRef<str>)]) -> Option<(&Rule, DescriptorKey)> {
        let mut node = self;
        let mut parts = Vec::new();
        for (key, value) in entries {
            let children = node.children.get(*key)?;
            let value = value.as_ref();
            let wildcard = || {
                let (pattern, child) = children
                    .wildcards
                    .iter()
                    .find(|(pattern, _)| pattern.wildcard.is_match(value.as_bytes()))?;
                Some((child, if pattern.is_shared { &pattern.text } else { value }))
            };
            let (child, counted_as) = children
                .exact
                .get(value)
                .map(|child| (child, value))
                .or_else(wildcard)
                .or(children.any.as_ref().map(|child| (child, value)))?;
            parts.push((counted_as, child.is_secret.unwrap_or(children.has_secret)));
            node = child;
        }
        Some((node.rule.as_ref()?, DescriptorKey::new(&parts)))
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
