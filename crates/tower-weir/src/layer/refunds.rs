//! Gives back the charges of limits that do not count the response's status.

use std::fmt;

use http::StatusCode;

use crate::{limiter::Allowed, rules::Counting};

pub(super) struct Refunds {
    pub(super) allowed: Allowed,
    pub(super) counting: Vec<Counting>,
}

impl Refunds {
    pub(super) fn apply(&self, status: StatusCode) {
        for counting in self.counting.iter().filter(|counting| !counting.counts(status)) {
            self.allowed.settle(Some(counting.limit.name()), 0);
        }
    }
}

impl fmt::Debug for Refunds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refunds").finish_non_exhaustive()
    }
}
