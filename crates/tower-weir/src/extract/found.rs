use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::Response;

use crate::model::{Key, StoreError};

/// The response with which an extractor rejected a request.
pub(crate) type Refusal = Arc<Response<Bytes>>;

/// A request may stand for so many keys under one rule.
const MAX_KEYS: usize = 4;

/// What the search for a request's key came to.
pub(crate) enum Found {
    Key(Key),
    /// The application might believe any of these, and honest clients send such requests. Each is charged.
    Several(Key, Vec<Key>),
    Missing,
    /// The request gives values that differ, or one that servers read in different ways.
    Conflict,

    /// The server did not say who the peer is.
    NoPeer,
    LookupFailed(StoreError),
    #[cfg_attr(not(feature = "axum"), allow(dead_code))]
    Refused(Refusal),
}

impl Found {
    /// The one value among `values`, as a key. If they differ, the application might believe one while we counted
    /// another. A value that is `None` is ambiguous by itself.
    #[inline]
    pub(super) fn only<'a>(
        mut values: impl Iterator<Item = Option<Cow<'a, [u8]>>>,
        key: fn(&[u8]) -> Key,
    ) -> Self {
        match values.next() {
            Some(None) => Self::Conflict,
            Some(first) if values.any(|other| other != first) => Self::Conflict,
            Some(Some(first)) if !first.is_empty() => Self::Key(key(&first)),
            _ => Self::Missing,
        }
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        if let Self::Refused(refusal) = self { Some(refusal.clone()) } else { None }
    }

    /// Each of the `keys`, unless there are too many.
    pub(super) fn each(keys: impl Iterator<Item = Key>) -> Self {
        let mut distinct = Vec::new();
        for key in keys {
            if !distinct.contains(&key) {
                distinct.push(key);
            }
            if distinct.len() > MAX_KEYS {
                return Self::Conflict;
            }
        }
        if distinct.len() > 1 { Self::Several(distinct.remove(0), distinct) } else { distinct.pop().into() }
    }

    /// The parts of a tuple as one key, or one for each combination. A part that is wrong says more than one that is
    /// missing.
    pub(super) fn tuple(mut parts: Vec<Self>) -> Self {
        let mut tuples = vec![Vec::new()];
        let mut any_missing = false;
        // A client must not get past an extractor by making another part ambiguous.
        parts.sort_by_key(|part| !matches!(part, Self::Refused(_)));
        for part in parts {
            match part {
                Self::Key(key) => tuples.iter_mut().for_each(|tuple| tuple.push(key.clone())),
                Self::Several(_, others) if (1 + others.len()) * tuples.len() > MAX_KEYS => {
                    return Self::Conflict;
                }
                Self::Several(first, others) => {
                    let with = |key: &Key, start: &[Key]| [start, std::slice::from_ref(key)].concat();
                    tuples = [&first]
                        .into_iter()
                        .chain(&others)
                        .flat_map(|key| tuples.iter().map(|start| with(key, start)))
                        .collect();
                }
                Self::Missing => any_missing = true,
                wrong => return wrong,
            }
        }
        if any_missing { Self::Missing } else { Self::each(tuples.into_iter().map(Key::tuple)) }
    }
}

impl From<Option<Key>> for Found {
    fn from(key: Option<Key>) -> Self {
        key.map_or(Self::Missing, Self::Key)
    }
}
