use crate::{error::StoreError, key::Key};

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
}

impl Found {
    /// The parts of a tuple as one key. A part that is wrong says more than one that is missing.
    pub(super) fn tuple(parts: Vec<Self>) -> Self {
        let (mut keys, mut any_missing) = (Vec::new(), false);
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
