//! Follows each call from its start to its result, which `admissions` or `refusals` then judges.

use tower_weir::{DecidedBy, FailurePolicy};

use super::{Checker, InstanceId, Rule, instance::Reply, local::Verdict};
use crate::{
    coverage::Path,
    model::{Counter, Name, Quota, Tenant},
    schedule::Charge,
    setup::DEADLINE,
    wire::Operation,
};

/// A waiter asks at least this often, with time for the answer.
const WAITER_ASKS: u64 = 400 + DEADLINE;

/// A request waits for fresh overrides for this long at most.
const WAKE_TIME: u64 = 101;

/// One limit that a caller asks for.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Ask {
    pub charge: Charge,
    /// The key's quota before any override. If the lookup has failed, this is what the last one gave.
    pub plan: Quota,
    pub lookup_failed: bool,
    /// Whether no earlier lookup has succeeded either, so that the plan is the rule's own.
    pub is_guess: bool,
    pub is_extension: bool,
    /// How long the caller is willing to wait for its turn.
    pub max_wait: Option<u64>,
}

/// What a caller is told.
#[derive(Debug, Hash)]
pub enum Outcome {
    /// A limit that has failed open is not listed.
    Allowed {
        limits: Vec<Seen>,
        is_in_doubt: bool,
    },
    /// Lists the limits that had no room.
    Denied(Vec<Seen>),
    Unavailable,
}

/// What a caller is told of one limit.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Seen {
    pub name: Name,
    pub decided_by: DecidedBy,
    pub remaining: u64,
    pub reset: u64,
    pub retry: Option<u64>,
    pub blocked: u64,
}

/// What one limit has charged a caller.
#[derive(Clone, Copy, Debug)]
pub struct Payment {
    pub counter: Counter,
    pub quota: Quota,
    pub(super) tenant: Option<Tenant>,
    pub(super) cost: u64,
    pub(super) source: Source,
    pub(super) window: usize,
    /// When it was made, by the instance's clock.
    pub(super) clock: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Redis,
    Lease,
    /// The local policy has admitted it, and Redis must get the units later.
    Pending,
    /// The same, but Redis may have them already. A billing period must find out, so it is never in doubt.
    InDoubt,
    /// Its call is this one of the instance's charges that have had no answer. Redis must get the units if it did not run.
    Unanswered(usize),
    /// The instance has counted it under the rule's own quota, and Redis must get the units later.
    Guess,
    /// The instance has counted it under this quota. There is a refund tag for each of the model's two counts.
    Memory {
        quota: Quota,
        refund_tags: [u64; 2],
        is_sent_later: bool,
    },
}

pub(super) struct Call {
    pub instance: InstanceId,
    pub event: u64,
    pub started_at: u64,
    pub limits: Vec<Asked>,
}

pub(super) struct Asked {
    pub ask: Ask,
    /// The quotas that were in force during the call. Only a waiter can have more than one, or a call that wakes
    /// its instance.
    pub quotas: Vec<Quota>,
    /// Whether the call must find the key blocked by an operator, and whether it may.
    pub is_blocked_by_name: bool,
    pub may_be_blocked_by_name: bool,
    pub blocked_until: u64,
    /// Whether the policy decides it without Redis being asked.
    pub lacks_quota: bool,
    /// What the local policy could have done earlier in a call that takes several steps.
    pub earlier: Verdict,
}

impl Call {
    pub fn asks_for_slots(&self) -> bool {
        self.limits.iter().any(|asked| asked.ask.charge.counter.name == Name::Slots)
    }
}

impl Payment {
    pub fn is_from_redis(&self) -> bool {
        matches!(self.source, Source::Redis | Source::Lease)
    }
}

impl Checker {
    /// Returns the call's number.
    pub fn call_started(&mut self, id: InstanceId, asks: &[Ask]) -> u64 {
        let event = self.record(id, "is asked for", &asks);
        let clock = self.override_time(id);
        let now = self.now();
        if self.instances[id].may_be_idle(now) {
            self.reach(Path::Wakes);
            self.instances[id].woke_at = now;
        }
        self.instances[id].last_call_at = now;
        let mut limits = Vec::new();
        for ask in asks {
            let counter = ask.charge.counter;
            let quota = self.quota_in_force(id, counter, ask.plan);
            let has_override = self.instances[id].overrides.is_live(counter, clock);
            if has_override || quota.debt_cap.is_some() {
                self.reach(if has_override { Path::UnderOverride } else { Path::AfterOverride });
            }
            if self.instances[id].overrides.has_two_layers(counter) {
                self.reach(Path::TimedOnPermanent);
            }
            let lacks_quota = ask.lookup_failed
                && !has_override
                && (ask.is_guess || self.policy(counter) != FailurePolicy::Local);
            let instance = &mut self.instances[id];
            if !ask.is_extension && !lacks_quota {
                instance.of(counter).ledger.plans.push((now, quota));
            }
            limits.push(Asked {
                ask: Ask { is_guess: ask.is_guess && !has_override, ..*ask },
                quotas: vec![quota],
                is_blocked_by_name: instance.overrides.blocks(counter, clock),
                may_be_blocked_by_name: instance.overrides.blocks(counter, clock),
                blocked_until: instance.of(counter).block.must_hold_until,
                lacks_quota,
                earlier: Verdict::default(),
            });
        }
        self.calls.insert(event, Call { instance: id, event, started_at: self.now(), limits });
        event
    }

    pub fn call_started_at(&self, number: u64) -> u64 {
        self.calls.get(&number).map_or(0, |call| call.started_at)
    }

    /// Judges the outcome, and returns what the caller has paid.
    pub fn call_ended(&mut self, number: u64, outcome: &Outcome) -> Vec<Payment> {
        let Some(mut call) = self.calls.remove(&number) else { return Vec::new() };
        self.review_open_calls(call.instance);
        self.record(call.instance, "answers", &(number, outcome));
        self.review(&mut call, true);
        self.check_overrides_were_fresh(&call, outcome);
        let unanswered = Vec::from_iter(call.limits.iter().map(|asked| self.take_unanswered(&call, asked)));
        let mut payments = Vec::new();
        match outcome {
            Outcome::Allowed { limits, is_in_doubt } => {
                self.reach(Path::Admitted);
                for (asked, unanswered) in call.limits.iter().zip(unanswered) {
                    let seen = limits.iter().find(|seen| seen.name == asked.ask.charge.counter.name);
                    payments.extend(self.check_admission(&call, asked, seen, *is_in_doubt, unanswered));
                }
            }
            Outcome::Denied(violated) => {
                self.reach(Path::Denied);
                if violated.is_empty() {
                    self.fail(Rule::Refusals, format!("call {number} is denied by no limit"));
                }
                for seen in violated {
                    self.check_denial(&call, seen);
                }
                self.charges_given_back(&call, violated);
            }
            Outcome::Unavailable => {
                self.check_unavailable(&call);
                self.charges_given_back(&call, &[]);
            }
        }
        // A request that is refused after a timeout may have been charged all the same.
        if !matches!(outcome, Outcome::Allowed { .. }) && self.is_faulty(&call) {
            self.note_doubt(&call);
        }
        self.note_end(&call);
        payments
    }

    /// The caller has hung up.
    pub fn call_cancelled(&mut self, number: u64) {
        let Some(call) = self.calls.get(&number) else { return };
        let now = self.now();
        let instance = &self.instances[call.instance];
        let counter = call.limits[0].ask.charge.counter;
        let has_asked =
            |reply: &Reply| reply.answer.counter == counter && reply.delivered_at + WAITER_ASKS >= now;
        let is_stuck = call.started_at + WAITER_ASKS < now
            && !instance.replies.iter().any(has_asked)
            && !instance.is_troubled_since(now - WAITER_ASKS);
        self.record(call.instance, "is hung up on by", &number);
        if is_stuck {
            self.fail(Rule::Refusals, format!("call {number} waits without asking Redis"));
        }
        self.reach(Path::Cancel);
        self.abandon_call(number);
    }

    /// The layer has new rules, which its waiters follow.
    pub fn rules_changed(&mut self, id: InstanceId, factor: u64) {
        let calls = self.calls.values_mut().filter(|call| call.instance == id);
        for ask in calls.flat_map(|call| &mut call.limits).map(|asked| &mut asked.ask) {
            let limit = self.setup.limits[&ask.charge.counter.name];
            if ask.max_wait.is_some() && limit.max_wait.is_some() {
                ask.plan = limit.quota.times(factor);
            }
        }
        self.review_open_calls(id);
    }

    /// Holds what `peek` or `spent` has given as `used` to Redis's answer.
    pub fn check_reading(&mut self, id: InstanceId, counter: Counter, used: u64) {
        let now = self.now();
        let is_same = |reply: &Reply| {
            let answer = reply.answer;
            reply.delivered_at == now
                && answer.counter == counter
                && !answer.row.admitted
                && answer.row.used == used
        };
        if !self.instances[id].replies.iter().any(is_same) {
            self.fail(
                Rule::Invoice,
                format!("instance {id} reads {used} units of {counter:?}, which Redis has not said"),
            );
        }
    }

    pub(super) fn abandon_call(&mut self, number: u64) {
        let Some(call) = self.calls.remove(&number) else { return };
        self.alarms.abandoned += call.limits.len() as u64;
        self.note_doubt(&call);
        self.note_end(&call);
    }

    fn note_doubt(&mut self, call: &Call) {
        for asked in &call.limits {
            self.instances[call.instance].of(asked.ask.charge.counter).ledger.is_approximate = true;
        }
    }

    /// The units that an instance's other calls ask for. They may hold them for a moment, even if they are denied in the end.
    pub(super) fn asked_by_others(&self, id: InstanceId, call: u64, counter: Counter) -> u64 {
        let others = self.calls.values().filter(|other| other.instance == id && other.event != call);
        let charges = others.filter(|other| other.limits.len() > 1).flat_map(|other| &other.limits);
        charges
            .map(|asked| asked.ask.charge)
            .filter(|charge| charge.counter == counter)
            .map(|charge| charge.cost)
            .sum()
    }

    /// What an instance knows has changed, so its calls that are under way may take their next steps.
    pub(super) fn review_open_calls(&mut self, id: InstanceId) {
        for number in
            Vec::from_iter(self.calls.values().filter(|call| call.instance == id).map(|call| call.event))
        {
            if let Some(mut call) = self.calls.remove(&number) {
                let takes_steps = call.limits.len() > 1 && self.setup.is_sharded && self.is_troubled(id);
                self.review(&mut call, takes_steps);
                self.calls.insert(number, call);
            }
        }
    }

    fn review(&mut self, call: &mut Call, may_decide_locally: bool) {
        let is_waking = self.is_waking(call) && self.now() <= call.started_at + WAKE_TIME;
        for asked in &mut call.limits {
            let counter = asked.ask.charge.counter;
            let quota = self.quota_in_force(call.instance, counter, asked.ask.plan);
            if (asked.ask.max_wait.is_some() || is_waking) && !asked.quotas.contains(&quota) {
                asked.quotas.push(quota);
                let now = self.now();
                self.instances[call.instance].of(counter).ledger.plans.push((now, quota));
            }
            if is_waking {
                let is_blocked = self.instances[call.instance]
                    .overrides
                    .blocks(counter, self.override_time(call.instance));
                asked.is_blocked_by_name &= is_blocked;
                asked.may_be_blocked_by_name |= is_blocked;
            }
            for quota in asked.quotas.iter().filter(|_| may_decide_locally) {
                asked.earlier =
                    asked.earlier.or(self.local_verdict(call.instance, call.event, &asked.ask, quota));
            }
        }
    }

    fn note_end(&mut self, call: &Call) {
        let now = self.now();
        let instance = &mut self.instances[call.instance];
        if call.asks_for_slots() {
            instance.slots_changed_at = now;
        }
    }

    /// The quota of a call's last try.
    pub(super) fn latest_quota(&self, call: &Call, asked: &Asked) -> Quota {
        match asked.ask.max_wait {
            Some(_) => self.quota_in_force(call.instance, asked.ask.charge.counter, asked.ask.plan),
            None => asked.quotas[asked.quotas.len() - 1],
        }
    }

    /// Whether the call may have to wait for fresh overrides. Until their read has ended, later calls do so too.
    pub(super) fn is_waking(&self, call: &Call) -> bool {
        let instance = &self.instances[call.instance];
        let read_time = if instance.is_troubled_since(instance.woke_at) { 12_000 } else { 2 * WAKE_TIME };
        instance.woke_at > 0 && call.started_at <= instance.woke_at + read_time
    }

    /// The open policy acts as the local one when the instance is overloaded, which a fault can make it seem.
    pub(super) fn decides_locally(&self, call: &Call, asked: &Asked) -> bool {
        let counter = asked.ask.charge.counter;
        let has_cause = asked.lacks_quota || self.is_faulty(call);
        counter.name == Name::PerInstance || has_cause && self.policy(counter) != FailurePolicy::Closed
    }

    pub(super) fn is_faulty(&self, call: &Call) -> bool {
        self.instances[call.instance].is_troubled_since(call.started_at)
    }

    pub(super) fn policy(&self, counter: Counter) -> FailurePolicy {
        self.setup.limits[&counter.name].policy
    }
}

/// Whether a reply is to this very charge. While a Cluster slot moves, which is a fault, a pool is charged without its tenant.
pub(super) fn answers(reply: &Reply, asked: &Asked, is_faulty: bool) -> bool {
    let Charge { counter, cost, tenant } = asked.ask.charge;
    let answer = &reply.answer;
    (answer.operation, answer.counter, answer.cost) == (Operation::Charge, counter, cost)
        && asked.quotas.contains(&answer.quota)
        && (answer.tenant == tenant || answer.tenant.is_none() && is_faulty)
}
