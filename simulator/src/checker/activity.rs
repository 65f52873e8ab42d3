//! Rule 8: the activity that the instances have published.

use tower_weir::internal::Activity;

use super::{Checker, Rule};
use crate::{coverage::Path, setup::Storage, telemetry::Decisions};

impl Checker {
    /// A report can be lost with its instance or with Redis's data, but it must never count twice.
    pub fn check_activity(&mut self, activity: &Activity, decisions: &Decisions) {
        // If Redis evicts the list of instances, it can no longer tell that a report is a repeat.
        if self.setup.storage == Storage::Evicting {
            return;
        }
        for (limit, buckets) in &activity.limits {
            let allowed: u64 = buckets.iter().map(|totals| totals.allowed).sum();
            let refused: u64 = buckets.iter().map(|totals| totals.refused).sum();
            let by_key: u64 =
                activity.refusals.iter().filter(|one| one.limit == *limit).map(|one| one.total).sum();
            let (true_allowed, true_refused) = (decisions.allowed(limit), decisions.refused(limit));
            if allowed > true_allowed || refused > true_refused || by_key > refused {
                let text = format!(
                    "{limit} has {allowed} allowed and {refused} refused, {by_key} of them by key, and the instances allowed \
                     {true_allowed} and refused {true_refused}"
                );
                self.fail(Rule::Activity, text);
            }
            if by_key > 0 {
                self.reach(Path::RefusalsPublished);
            }
        }
    }
}
