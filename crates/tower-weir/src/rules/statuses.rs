//! Limits that count only the requests that end in some statuses.

use std::sync::Arc;

use http::StatusCode;

use crate::model::Limit;

/// A limit, and the statuses that it counts. A request with any other is refunded.
pub(crate) struct Counting {
    pub(crate) limit: Limit,
    pub(super) statuses: Arc<[StatusCode]>,
}

impl Counting {
    pub(crate) fn counts(&self, status: StatusCode) -> bool {
        self.statuses.contains(&status)
    }
}
