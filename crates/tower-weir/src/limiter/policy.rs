//! What becomes of the limits that could not be checked.

use super::line::{self, Account, Group, Line, Stage};
use crate::{
    error::StoreErrorKind,
    limit::FailurePolicy,
    store::{Operation, memory::MemoryStore},
};

pub(super) struct Policy {
    pub(super) default: FailurePolicy,
    pub(super) instances: u64,
}

impl Policy {
    /// Settles the failed lines that need no counting, and gives those to count in memory.
    fn sort(&self, lines: &mut [Line]) -> Group {
        let mut local = Group::new();
        for (place, line) in
            lines.iter_mut().enumerate().filter(|(_, line)| matches!(line.stage, Stage::Failed))
        {
            let (limit, quota, cost) = (&line.charge().limit, line.charge().quota(), line.charge().cost);
            let overloaded =
                line.error.as_ref().is_some_and(|error| error.kind() == StoreErrorKind::Overloaded);
            let share = quota.share(self.instances);
            line.stage = match limit.failure_policy().unwrap_or(self.default) {
                FailurePolicy::Closed => Stage::FailedClosed,
                _ if quota.is_unlimited() => Stage::FailedOpen,
                // Load alone must not open the gate, and what can never fit needs no store to deny.
                FailurePolicy::Open if !overloaded && quota.could_fit(cost) => Stage::FailedOpen,
                // Too big for this instance's share: worth retrying, unlike one that never fits.
                _ if quota.could_fit(cost) && !share.could_fit(cost) => Stage::FailedClosed,
                _ => {
                    line.usage.charge.limit = limit.with_quota(share);
                    local.push(place);
                    Stage::Waiting
                }
            };
        }
        local
    }

    pub(super) fn apply(&self, lines: &mut [Line], memory: &MemoryStore) {
        let local = self.sort(lines);
        if !local.is_empty() && !line::refused(lines) {
            let answer = memory.run(Operation::Charge, line::charges(lines, &local));
            line::record(lines, &local, &answer, &Account::Memory);
        }
    }
}
