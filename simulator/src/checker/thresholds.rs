//! Rule 7: the events that the hook for thresholds gets.

use std::collections::BTreeMap;

use tower_weir::Threshold;

use super::{Checker, InstanceId, Rule, window};
use crate::{
    coverage::Path,
    model::{Answer, Counter, Name},
    setup::{BOUNDARY, THRESHOLDS},
    wire::Operation,
};

/// A counter, a window, the limit's amount and a percentage.
type Event = (Counter, usize, u64, u32);

#[derive(Default)]
pub(super) struct Thresholds {
    /// The most that Redis has had as used, for each counter and window.
    most_used: BTreeMap<(Counter, usize), u64>,
    /// The events that a refusal by Redis justifies.
    refusals: Vec<Event>,
    /// Each counter's last change, and the instance that made it.
    last_change: BTreeMap<Counter, (InstanceId, Answer)>,
    /// Each event's id, and the instance whose hook last succeeded for it, with the time.
    ids: BTreeMap<Event, String>,
    announced: BTreeMap<Event, (InstanceId, u64)>,
}

impl Checker {
    pub(super) fn note_for_thresholds(&mut self, id: InstanceId, answer: &Answer) {
        let Answer { counter, quota, .. } = *answer;
        if counter.name != Name::Plan || answer.operation == Operation::Report {
            return;
        }
        let window = window(answer.ran_at);
        let most_used = self.thresholds.most_used.entry((counter, window)).or_default();
        *most_used = answer.row.used.max(*most_used);
        if answer.operation == Operation::Charge
            && answer.balance().available(&quota) < answer.cost
            && !answer.row.admitted
        {
            self.thresholds.refusals.push((counter, window, quota.limit, 100));
        }
        let changes_usage =
            matches!(answer.operation, Operation::Force | Operation::Refund | Operation::Restart);
        if answer.row.admitted || changes_usage && answer.has_changed {
            self.thresholds.last_change.insert(counter, (id, *answer));
        }
    }

    pub fn threshold_announced(&mut self, id: InstanceId, threshold: &Threshold, has_succeeded: bool) {
        self.record(id, "announces", &(threshold.id(), has_succeeded));
        self.reach(Path::ThresholdAnnounced);
        let key =
            threshold.key().to_string().trim_start_matches("id:").parse().expect("a key of the simulator's");
        let counter = Counter { name: Name::Plan, key };
        let window = usize::from(threshold.window().start >= crate::limits::time(BOUNDARY));
        let (amount, percent) = (threshold.limit().quota().limit(), threshold.percent());
        let event = (counter, window, amount, percent);

        let most_used = self.thresholds.most_used.get(&(counter, window)).copied().unwrap_or(0);
        if most_used * 100 < amount * u64::from(percent) && !self.thresholds.refusals.contains(&event) {
            self.fail(
                Rule::Thresholds,
                format!("{} is announced, and at most {most_used} were used", threshold.id()),
            );
        }
        if self.thresholds.ids.entry(event).or_insert_with(|| threshold.id().to_owned()) != threshold.id() {
            self.fail(Rule::Thresholds, format!("{} has had another id", threshold.id()));
        }
        // An instance that is cut off, or ends, may not be able to tell the others that it has announced an event.
        let may_repeat = |&(first, at): &(InstanceId, u64)| {
            let [first, this] = [first, id].map(|id| &self.instances[id]);
            self.last_loss > 0 || first.has_ended || first.is_troubled_since(at) || this.is_troubled_since(at)
        };
        if self.thresholds.announced.get(&event).is_some_and(|earlier| !may_repeat(earlier)) {
            self.fail(Rule::Thresholds, format!("{} is announced twice", threshold.id()));
        }
        if has_succeeded {
            self.thresholds.announced.insert(event, (id, self.now()));
        } else {
            self.reach(Path::HookFails);
        }
    }

    /// An event that is due, and has not been announced. It is due if any hook has been called for it. It is also due if the
    /// last change to its counter has reached it, and the instance that made that change is still running.
    pub fn missing_threshold(&self) -> Option<Event> {
        let changes = self.thresholds.last_change.values().filter(|(id, answer)| {
            self.instances[*id].is_serving() && window(answer.ran_at) == window(self.now())
        });
        let reached = changes.flat_map(|(_, Answer { counter, quota, row, ran_at, .. })| {
            let is_reached = |percent: &u32| row.used * 100 >= quota.limit * u64::from(*percent);
            THRESHOLDS
                .into_iter()
                .filter(is_reached)
                .map(|percent| (*counter, window(*ran_at), quota.limit, percent))
        });
        let mut due = reached.chain(self.thresholds.ids.keys().copied()).filter(|_| self.last_loss == 0);
        due.find(|event| !self.thresholds.announced.contains_key(event))
    }

    pub fn check_thresholds_are_announced(&mut self) {
        if let Some(event) = self.missing_threshold() {
            self.fail(Rule::Thresholds, format!("{event:?} is never announced"));
        }
    }
}
