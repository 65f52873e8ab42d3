//! The names of the limits in the layers' rules, to tell a mistyped name from a limit that did not apply.

use std::collections::BTreeSet;

use parking_lot::RwLock;

use crate::{
    model::{Limit, quote},
    observe::LogInterval,
};

#[derive(Default)]
pub(crate) struct Names {
    known: RwLock<BTreeSet<String>>,
    warning: LogInterval,
}

impl Names {
    /// Names are never taken out, because requests in flight finish under the old rules.
    pub(crate) fn add<'a>(&self, limits: impl Iterator<Item = &'a Limit>) {
        self.known.write().extend(limits.map(|limit| limit.name().to_owned()));
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.known.read().contains(name)
    }

    /// `others` are the limits of the request, which may not come from a layer.
    pub(super) fn warn_of_unknown<'a>(&self, name: &str, others: impl Iterator<Item = &'a Limit>) {
        const LISTED: usize = 20;
        if !self.warning.is_due() {
            return;
        }
        let mut names = Vec::from_iter(others.map(|limit| quote(limit.name())));
        let mut known = Vec::from_iter(self.known.read().iter().map(|name| quote(name)));
        known.retain(|name| !names.contains(name));
        names.extend(known);
        names.truncate(LISTED);
        tracing::warn!(
            "no limit is named {}, so its reservation settles nothing; the limits are {}",
            quote(name),
            names.join(", ")
        );
    }
}
