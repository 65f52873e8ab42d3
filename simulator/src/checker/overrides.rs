//! The live overrides and the operators' blocks that an instance has read, and the quota that follows from them.

use std::collections::BTreeMap;

use redis::Value;

use super::{Checker, InstanceId, Rule};
use crate::model::{Counter, Name, Quota};

/// The limiter stops waiting for a command other than the script after this long.
const COMMAND_TIMEOUT: u64 = 1000;

#[derive(Debug, Default)]
pub struct Overrides {
    /// Each one's limit, and when it ends.
    quotas: BTreeMap<Counter, (u64, Option<u64>)>,
    /// When each block ends. One that was lifted ends at 0.
    blocks: BTreeMap<Counter, u64>,
    read_at: u64,
}

impl Overrides {
    /// Reads the reply to `HGETALL`. The architecture page has the format.
    pub(super) fn parse(reply: &Value, now: u64) -> Self {
        let fields: BTreeMap<String, String> = redis::from_redis_value_ref(reply).expect("a hash");
        let mut overrides = Self { read_at: now, ..Self::default() };
        for (field, value) in &fields {
            let Some((key, name)) = field.trim_start_matches("block ").split_once(' ') else { continue };
            let key = key.trim_start_matches("id:").parse().expect("a key of the simulator's");
            let counter = Counter { name: Name::parse(name).expect("a limit of the simulator's"), key };
            let value: serde_json::Value = value.parse().expect("JSON");
            let ends = value["ends_ms"].as_u64();
            if let Some(quota) = value["quota"].as_str() {
                let limit = quota.split(['/', ' ']).next().and_then(|limit| limit.parse().ok());
                overrides.quotas.insert(counter, (limit.expect("a limit"), ends));
            } else {
                overrides.blocks.insert(counter, ends.filter(|_| value["lifted"] == false).unwrap_or(0));
            }
        }
        overrides
    }

    /// Whether an operator has blocked the key by the limit's name. `clock` is the instance's time.
    pub(super) fn blocks(&self, counter: Counter, clock: u64) -> bool {
        self.blocks.get(&counter).is_some_and(|ends| clock < *ends)
    }

    pub(super) fn is_live(&self, counter: Counter, clock: u64) -> bool {
        self.quotas.get(&counter).is_some_and(|(_, ends)| ends.is_none_or(|ends| clock < ends))
    }
}

impl Checker {
    /// The quota that is in force on an instance now, for a key that has this `plan`.
    pub fn quota_in_force(&self, id: InstanceId, counter: Counter, plan: Quota) -> Quota {
        let Some(&(limit, ends)) = self.instances[id].overrides.quotas.get(&counter) else { return plan };
        let smallest = self.setup.limits[&counter.name].quota;
        let overriding = smallest.times(limit / smallest.limit);
        let Some(since_end) = ends.and_then(|ends| self.clock(id).checked_sub(ends)) else {
            return overriding;
        };

        // What an override admitted is no debt after its end, for as long as any of it can count.
        let counts_for = (overriding.burst.div_ceil(limit) + 1) * plan.period;
        let can_be_in_debt = !plan.is_billing() && counter.name != Name::Slots;
        Quota { debt_cap: (can_be_in_debt && since_end < counts_for).then_some(plan.burst), ..plan }
    }

    pub(super) fn overrides_delivered(&mut self, id: InstanceId, mut new: Overrides, sent_at: u64) {
        if self.now() >= sent_at + COMMAND_TIMEOUT {
            return;
        }
        // A lifted block stays stored, so one that is missing was lost. It goes on holding.
        for (&counter, &ends) in &self.instances[id].overrides.blocks {
            if ends > self.clock(id) {
                new.blocks.entry(counter).or_insert(ends);
            }
        }
        self.trace(format_args!("instance {id} reads {new:?}"));
        self.instances[id].overrides = new;
    }

    pub(super) fn check_overrides_are_fresh(&mut self, id: InstanceId) {
        let instance = &self.instances[id];
        let changed = self.last_override_change;
        if instance.overrides.read_at < changed && instance.must_know_of(changed, self.now()) {
            self.fail(
                Rule::Blocks,
                format!("instance {id} has not read the overrides and blocks since they changed"),
            );
        }
    }
}
