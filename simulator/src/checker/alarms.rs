//! Rule 6: the metric `weir_uncounted_total`.

use std::collections::BTreeSet;

use super::{Checker, InstanceId, Rule};
use crate::{coverage::Path, server::Bytes, telemetry::Uncounted};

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
    losses_reported: u64,
}

/// What an instance can know of the data that Redis has lost.
#[derive(Default)]
pub(super) struct LossWatch {
    /// The markers that existed when it last read them.
    markers: BTreeSet<Bytes>,
    /// When it had its first reply to `INFO`, which only tells it what kind of server this is.
    connected_at: Option<u64>,
    /// It has read the `INFO` that it later compares.
    has_info: bool,
    /// When Redis lost data that the instance has yet to report.
    unreported_since: Option<u64>,
    reports_justified: u64,
}

impl LossWatch {
    pub fn saw_marker(&mut self, name: &Bytes, exists: bool) {
        if exists {
            self.markers.insert(name.clone());
        } else {
            self.markers.remove(name);
        }
    }

    pub fn saw_info(&mut self, sent_at: u64, now: u64) {
        let connected_at = *self.connected_at.get_or_insert(now);
        self.has_info |= !self.markers.is_empty() && sent_at > connected_at;
    }

    /// Whether it has something to compare with. While Redis is full, it cannot replace a marker that is gone.
    fn is_watching(&self) -> bool {
        self.has_info && !self.markers.is_empty()
    }
}

impl Checker {
    /// Reads the metric after an instance has had a reply, and nothing else has happened.
    pub fn check_loss_reports(&mut self, id: InstanceId, uncounted: &Uncounted) {
        let reports = uncounted.store_lost() - self.alarms.losses_reported;
        if reports == 0 {
            return;
        }
        self.record(id, "reports lost data", &reports);
        self.reach(Path::LossReported);
        self.alarms.losses_reported += reports;
        let watch = &mut self.instances[id].loss_watch;
        watch.unreported_since = None;
        match watch.reports_justified.checked_sub(reports) {
            Some(left) => watch.reports_justified = left,
            None => {
                self.fail(Rule::Alarms, format!("instance {id} reports a loss of data that did not happen"))
            }
        }
    }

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

    pub(super) fn data_lost(&mut self) {
        let now = self.now();
        self.last_loss = now;
        // One loss can show in `INFO` and in each marker, and behind a proxy there are 36 of those.
        let signs = if self.setup.is_sharded { 37 } else { 2 };
        for instance in &mut self.instances {
            let watch = &mut instance.loss_watch;
            watch.reports_justified += signs;
            if watch.is_watching() {
                watch.unreported_since.get_or_insert(now);
            } else {
                // It has nothing to compare with, so it cannot tell a block that was lost from one that was lifted.
                instance.counters.values_mut().for_each(|knowledge| knowledge.block.must_hold_until = 0);
            }
        }
    }

    pub(super) fn check_loss_was_reported(&mut self, id: InstanceId) {
        let instance = &self.instances[id];
        if instance.loss_watch.unreported_since.is_some_and(|lost| instance.must_know_of(lost, self.now())) {
            self.fail(Rule::Alarms, format!("instance {id} has not reported that Redis lost data"));
        }
    }
}
