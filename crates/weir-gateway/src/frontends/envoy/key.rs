//! A descriptor's values as the key of its counter.

use percent_encoding::percent_decode_str;
use tower_weir::Key;

/// The keys that Envoy's own actions give an address, a cluster, or a value from its configuration.
const HARMLESS_KEYS: [&str; 8] = [
    "destination_cluster",
    "generic_key",
    "header_match",
    "masked_remote_address",
    "query_match",
    "remote_address",
    "remote_address_match",
    "source_cluster",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Secrecy {
    Readable,
    /// The value is hashed, and release 0.2 stored it in clear.
    Hashed,
    /// The value is hashed, and release 0.1 stored it in clear.
    Credential,
}

impl Secrecy {
    /// The secrecy of a value that a client can choose, under a key that the file says nothing about.
    pub(super) fn of_key(key: &str) -> Self {
        if HARMLESS_KEYS.contains(&key) { Self::Readable } else { Self::Hashed }
    }
}

/// A descriptor's value. One that was read from a stored key may be known only by its hash.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Plain(&'a str),
    Hashed(&'a Key),
}

#[derive(Clone)]
pub(super) struct DescriptorKey {
    pub(super) key: Key,
    /// The other keys that earlier releases stored it under, which have more of it in clear.
    pub(super) earlier: Vec<Key>,
}

impl DescriptorKey {
    pub(super) fn new(values: &[(Value<'_>, Secrecy)]) -> Self {
        let hashing = |is_secret: &dyn Fn(Secrecy) -> bool| {
            Key::tuple(values.iter().map(|&(value, secrecy)| part(value, is_secret(secrecy))))
        };
        let mut key = hashing(&|_| false);
        let mut earlier = Vec::new();
        for level in [Secrecy::Credential, Secrecy::Hashed] {
            if !is_hashed_for_length(&key) && values.iter().any(|(_, secrecy)| *secrecy == level) {
                earlier.push(std::mem::replace(&mut key, hashing(&|secrecy| secrecy >= level)));
            }
        }
        earlier.retain(|old| *old != key);
        earlier.dedup();
        Self { key, earlier }
    }
}

fn part(value: Value<'_>, is_secret: bool) -> Key {
    match value {
        Value::Hashed(key) => key.clone(),
        Value::Plain(text) => match Key::id(text) {
            id if is_secret && !is_hashed_for_length(&id) => Key::secret(text),
            id => id,
        },
    }
}

/// What is long has always been hashed, and keeps its key.
fn is_hashed_for_length(key: &Key) -> bool {
    key.to_string().starts_with("h:")
}

/// The parts of a stored key.
pub(super) struct StoredValues(Vec<Result<String, Key>>);

impl StoredValues {
    pub(super) fn of(key: &Key) -> Self {
        let value = |part: &str| match part.strip_prefix("id:") {
            Some(text) => Ok(percent_decode_str(text).decode_utf8_lossy().into_owned()),
            None => Err(Key::from_stored(part).unwrap_or_else(|_| key.clone())),
        };
        Self(key.to_string().trim_matches(['(', ')']).split(',').map(value).collect())
    }

    pub(super) fn values(&self) -> Vec<Value<'_>> {
        self.0
            .iter()
            .map(|part| part.as_ref().map_or_else(Value::Hashed, |text| Value::Plain(text)))
            .collect()
    }
}
