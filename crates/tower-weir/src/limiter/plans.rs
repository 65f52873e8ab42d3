//! The quota that each key was last seen to have, under a limit's name.

use crate::{
    model::{Charge, Clock, Key, Limit, Now, Quota},
    store::table::{Expiring, Table},
};

pub(crate) struct Plans(Table<Plan>);

struct Plan(Quota);

/// However old a plan is, it is nearer the truth than the rule's own quota. So only a full table forgets one.
impl Expiring for Plan {
    fn is_stale(&self, _: Now) -> bool {
        false
    }
}

impl Plans {
    pub(crate) fn new(bytes: usize, clock: &Clock) -> Self {
        Self(Table::new(bytes, clock))
    }

    pub(crate) fn remember(&self, charge: &Charge) {
        let id = charge.limit.series().id_by_name(&charge.key);
        self.0.lock(id).put(id, Plan(charge.quota()));
    }

    pub(crate) fn recall(&self, charge: &Charge) -> Option<Quota> {
        self.recall_for(&charge.limit, &charge.key)
    }

    pub(crate) fn recall_for(&self, limit: &Limit, key: &Key) -> Option<Quota> {
        let id = limit.series().id_by_name(key);
        self.0.lock(id).update(id, |plan| plan.0)
    }
}
