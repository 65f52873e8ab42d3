//! The live overrides and the operators' blocks that an instance has read, and the quota that follows from them.

use std::collections::BTreeMap;

use redis::Value;

use super::{
    Checker, InstanceId, Rule,
    calls::{Asked, Call, Outcome},
    instance::PROPAGATION,
};
use crate::model::{Counter, Name, Quota};

#[derive(Debug, Default)]
pub struct Overrides {
    quotas: BTreeMap<Counter, Override>,
    /// When each block ends. One that was lifted ends at 0.
    blocks: BTreeMap<Counter, u64>,
    /// When each override and each block was set.
    quota_stamps: BTreeMap<Counter, u64>,
    block_stamps: BTreeMap<Counter, u64>,
    has_hash: bool,
    read_at: u64,
}

#[derive(Clone, Copy, Debug)]
struct Override {
    /// This is `None` for `unlimited`.
    limit: Option<u64>,
    ends: Option<u64>,
    /// The limit of the permanent override that it lies on top of, if there is one.
    beneath: Option<Option<u64>>,
}

impl Overrides {
    /// Reads the reply to `HGETALL`. The architecture page has the format.
    pub(super) fn parse(reply: &Value, now: u64) -> Self {
        let fields: BTreeMap<String, String> = redis::from_redis_value_ref(reply).expect("a hash");
        let mut overrides = Self { has_hash: !fields.is_empty(), read_at: now, ..Self::default() };
        for (field, value) in &fields {
            let Some((key, name)) = field.trim_start_matches("block ").split_once(' ') else { continue };
            let key = key.trim_start_matches("id:").parse().expect("a key of the simulator's");
            let counter = Counter { name: Name::parse(name).expect("a limit of the simulator's"), key };
            let value: serde_json::Value = value.parse().expect("JSON");
            let ends = value["ends_ms"].as_u64();
            let stamp = value["at_ms"].as_u64().expect("a stamp");
            if value["quota"].is_string() {
                let limit = |value: &serde_json::Value| {
                    value["quota"].as_str()?.split(['/', ' ']).next()?.parse().ok()
                };
                let top = value.get("timed").unwrap_or(&value);
                let beneath = value.get("timed").map(|_| limit(&value));
                overrides.quota_stamps.insert(counter, stamp);
                overrides
                    .quotas
                    .insert(counter, Override { limit: limit(top), ends: top["ends_ms"].as_u64(), beneath });
            } else {
                overrides.block_stamps.insert(counter, stamp);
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
        self.quotas
            .get(&counter)
            .is_some_and(|one| one.beneath.is_some() || one.ends.is_none_or(|ends| clock < ends))
    }

    pub(super) fn has_two_layers(&self, counter: Counter) -> bool {
        self.quotas.get(&counter).is_some_and(|one| one.beneath.is_some())
    }
}

impl Checker {
    /// The quota that is in force on an instance now, for a key that has this `plan`.
    pub fn quota_in_force(&self, id: InstanceId, counter: Counter, plan: Quota) -> Quota {
        let Some(&Override { limit, ends, beneath }) = self.instances[id].overrides.quotas.get(&counter)
        else {
            return plan;
        };
        let smallest = self.setup.limits[&counter.name].quota;
        let quota = |limit: Option<u64>| {
            limit.map_or(smallest.uncapped(), |limit| smallest.times(limit / smallest.limit))
        };
        let overriding = quota(limit);
        let Some(since_end) = ends.and_then(|ends| self.override_time(id).checked_sub(ends)) else {
            return overriding;
        };
        let plan = beneath.map_or(plan, quota);

        // What an override admitted is no debt after its end, for as long as any of it can count.
        let counts_for = (overriding.burst.div_ceil(overriding.limit) + 1) * plan.period;
        let can_be_in_debt = !plan.is_billing() && counter.name != Name::Slots;
        Quota { debt_cap: (can_be_in_debt && since_end < counts_for).then_some(plan.burst), ..plan }
    }

    pub(super) fn overrides_delivered(&mut self, id: InstanceId, mut new: Overrides) {
        // Without a marker, an override that is missing from the hash looks like one that was cleared long ago.
        let has_missed_loss = std::mem::take(&mut self.instances[id].loss_watch.has_missed_loss);
        let keeps_missing = !(has_missed_loss && new.has_hash);
        // Otherwise, what is missing or has an earlier stamp was lost. It goes on holding.
        let known = &self.instances[id].overrides;
        for (&counter, &stamp) in &known.block_stamps {
            if new.block_stamps.get(&counter).is_none_or(|theirs| *theirs < stamp) {
                new.block_stamps.insert(counter, stamp);
                new.blocks.insert(counter, known.blocks[&counter]);
            }
        }
        for (&counter, &stamp) in &known.quota_stamps {
            if new.quota_stamps.get(&counter).map_or(keeps_missing, |theirs| *theirs < stamp) {
                new.quota_stamps.insert(counter, stamp);
                new.quotas.insert(counter, known.quotas[&counter]);
            }
        }
        self.trace(format_args!("instance {id} reads {new:?}"));
        self.instances[id].overrides = new;
    }

    /// A call obeys a block that is 2 s old, even if its instance has been idle.
    pub(super) fn check_overrides_were_fresh(&mut self, call: &Call, outcome: &Outcome) {
        let instance = &self.instances[call.instance];
        let since =
            self.last_override_change.max(instance.started_at).max(instance.troubled_until.unwrap_or(0));
        if since + PROPAGATION > call.started_at
            || !matches!(outcome, Outcome::Allowed { .. })
            || self.last_loss > 0
        {
            return;
        }
        let clock = self.override_time(call.instance);
        let is_blocked = |asked: &Asked| instance.overrides.blocks(asked.ask.charge.counter, clock);
        if instance.overrides.read_at < self.last_override_change || call.limits.iter().any(is_blocked) {
            self.fail(
                Rule::Blocks,
                format!("instance {} admits call {} by old overrides", call.instance, call.event),
            );
        }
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
