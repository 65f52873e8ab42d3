use std::sync::Arc;

use bytes::Bytes;
use http::Response;

use crate::model::{Key, StoreError};

/// The response with which an extractor rejected a request.
pub(crate) type Refusal = Arc<Response<Bytes>>;

/// What the search for a request's key came to.
pub(crate) enum Found {
    Key(Key),
    Missing,
    /// The request gives two different values.
    Conflict,
    /// The request has a key that cannot be used, through no fault of the client. Its address stands in.
    Unclear,
    /// The server did not say who the peer is.
    NoPeer,
    LookupFailed(StoreError),
    #[cfg_attr(not(feature = "axum"), allow(dead_code))]
    Refused(Refusal),
}

impl Found {
    /// The parts of a tuple as one key. A part that is wrong says more than one that is missing.
    pub(super) fn tuple(mut parts: Vec<Self>) -> Self {
        let (mut keys, mut any_missing) = (Vec::new(), false);
        // A client must not get past an extractor by making another part unclear.
        parts.sort_by_key(|part| !matches!(part, Self::Refused(_)));
        for part in parts {
            match part {
                Self::Key(key) => keys.push(key),
                Self::Missing => any_missing = true,
                wrong => return wrong,
            }
        }
        if any_missing { Self::Missing } else { Self::Key(Key::tuple(keys)) }
    }
}

impl From<Option<Key>> for Found {
    fn from(key: Option<Key>) -> Self {
        key.map_or(Self::Missing, Self::Key)
    }
}
