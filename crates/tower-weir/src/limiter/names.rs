//! The names of the limits in the layers' rules, to tell a mistyped name from a limit that did not apply.

use std::{collections::BTreeMap, sync::Weak};

use parking_lot::RwLock;

use crate::{
    model::{Limit, limit::Name, quote},
    observe::LogInterval,
};

#[derive(Default)]
pub(crate) struct Names {
    known: RwLock<BTreeMap<String, Vec<Weak<Name>>>>,
    warning: LogInterval,
}

impl Names {
    /// A name stays for as long as a limit has it, because requests in flight finish under the old rules.
    pub(crate) fn add<'a>(&self, limits: impl Iterator<Item = &'a Limit>) {
        let mut known = self.known.write();
        known.retain(|_, owners| {
            owners.retain(|owner| owner.strong_count() > 0);
            !owners.is_empty()
        });
        for limit in limits {
            let owners = known.entry(limit.name().to_owned()).or_default();
            let owner = limit.weak_name();
            if !owners.iter().any(|known| known.ptr_eq(&owner)) {
                owners.push(owner);
            }
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.known.read().contains_key(name)
    }

    /// `others` are the limits of the request, which may not come from a layer.
    pub(super) fn warn_of_unknown<'a>(&self, name: &str, others: impl Iterator<Item = &'a Limit>) {
        const LISTED: usize = 20;
        if !self.warning.is_due() {
            return;
        }
        let mut names = Vec::from_iter(others.map(|limit| quote(limit.name())));
        let mut known = Vec::from_iter(self.known.read().keys().map(|name| quote(name)));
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
