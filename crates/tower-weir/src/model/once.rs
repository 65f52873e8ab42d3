//! The ids that make a record or a refund safe to repeat.

use std::fmt;

use arrayvec::ArrayString;

use super::{
    error::{StoreError, StoreErrorKind, quote},
    identity::{self, CounterId},
    key::{self, Key},
    limit::Limit,
};

/// An id is remembered for this long. The script has the same number.
pub(crate) const ONCE_KEPT_MS: u64 = 7 * 86_400_000;
const LONGEST: usize = 40;

/// An id as it is stored and logged. A long one, or one with unusual characters, is hashed. Hashing leaves a stored id
/// as it is, so an id from the log can be given again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OnceId(ArrayString<LONGEST>);

impl OnceId {
    pub(crate) fn new(id: &str) -> Self {
        let is_plain = !id.is_empty() && key::escape(id).to_string() == id;
        let plain = ArrayString::from(id).ok().filter(|_| is_plain);
        Self(plain.unwrap_or_else(|| ArrayString::from(&key::digest(id.as_bytes())).unwrap_or_default()))
    }

    /// What follows the key in the id's name in Redis.
    pub(crate) fn name(&self, limit: &Limit, is_refund: bool) -> String {
        let sign = if is_refund { '-' } else { '+' };
        format!("once={}={sign}{}", limit.series().stored_name(), self.0)
    }

    /// Stands for the id in this process's tables.
    pub(crate) fn counter(&self, limit: &Limit, key: &Key, is_refund: bool) -> CounterId {
        identity::counter_id(&self.name(limit, is_refund), key)
    }

    pub(crate) fn has_other_units(&self, limit: &Limit, key: &Key, cost: u64) -> StoreError {
        let limit = quote(limit.name());
        let problem = format!(
            "limit {limit}: the id {self} was used for {key} with other units than {cost}; give each event an id of its own"
        );
        StoreError::new(StoreErrorKind::Invalid, problem)
    }
}

impl fmt::Display for OnceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
