//! A descriptor's values as the key of its counter.

use percent_encoding::percent_decode_str;
use tower_weir::Key;

#[derive(Clone)]
pub(super) struct DescriptorKey {
    pub(super) key: Key,
    /// The key with its secrets in clear, as earlier releases stored it, if that is another.
    pub(super) in_clear: Option<Key>,
}

impl DescriptorKey {
    /// From each value, and whether it is a secret.
    pub(super) fn new(values: &[(&str, bool)]) -> Self {
        let in_clear = Key::tuple(values.iter().map(|(value, _)| Key::id(value)));
        // What is long has always been hashed, and keeps its key.
        let is_hashed = |key: &Key| key.to_string().starts_with("h:");
        if values.iter().all(|(_, is_secret)| !is_secret) || is_hashed(&in_clear) {
            return Self { key: in_clear, in_clear: None };
        }
        let part = |&(value, is_secret): &(&str, bool)| match Key::id(value) {
            id if is_secret && !is_hashed(&id) => Key::secret(value),
            id => id,
        };
        let key = Key::tuple(values.iter().map(part));
        Self { in_clear: (in_clear != key).then_some(in_clear), key }
    }
}

/// The values in a stored key. One that was hashed is `None`.
pub(super) fn values_in(key: &Key) -> Vec<Option<String>> {
    let value =
        |part: &str| Some(percent_decode_str(part.strip_prefix("id:")?).decode_utf8_lossy().into_owned());
    key.to_string().trim_matches(['(', ')']).split(',').map(value).collect()
}
