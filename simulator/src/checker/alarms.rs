//! Rule 6: the metric `weir_uncounted_total`.

use super::{Checker, Rule};
use crate::telemetry::Uncounted;

/// What the metric should show, for the whole fleet.
#[derive(Default)]
pub(super) struct Alarms {
    /// The charges that were admitted by a failure policy.
    pub by_policy: u64,
    /// The charges of callers that went before their answer. A policy may have admitted those too.
    pub abandoned: u64,
    /// The adjustments that the network has lost.
    pub adjustments_lost: u64,
    /// Whether anything else has happened for which an instance gives up an adjustment.
    pub may_give_up: bool,
    pub losses_reported: u64,
}

impl Checker {
    /// Reads the metric at the end of the run.
    pub fn check_alarms(&mut self, uncounted: &Uncounted) {
        let Alarms { by_policy, abandoned, adjustments_lost, may_give_up, .. } = self.alarms;
        let counted = uncounted.by_policy();
        if !(by_policy..=by_policy + abandoned).contains(&counted) {
            let text = format!(
                "{counted} charges are counted as admitted by a policy; {by_policy} were, and {abandoned} more may be"
            );
            self.fail(Rule::Alarms, text);
        }
        let counted = uncounted.settlement_lost();
        if counted < adjustments_lost || counted > adjustments_lost && !may_give_up {
            self.fail(
                Rule::Alarms,
                format!("{counted} settlements are counted as lost, and {adjustments_lost} were"),
            );
        }
        if uncounted.others() > 0 {
            self.fail(Rule::Alarms, format!("something that did not happen is counted: {uncounted:?}"));
        }
    }
}
