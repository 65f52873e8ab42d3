//! Rules 1 and 2 as a caller sees them. Each admission and each refusal must be backed by an answer that Redis gave to that
//! instance under the right quota, or else by the failure policy, and that only during a fault.

use tower_weir::{DecidedBy, FailurePolicy};

use super::{
    Checker, InstanceId, Rule, instance::Reply, invoice::LEASE_TERM, local::Verdict, slots::Permit, window,
};
use crate::{
    coverage::Path,
    model::{Algorithm, Counter, Name, Quota, Tenant},
    schedule::Charge,
    setup::{DAY, DEADLINE},
    wire::Operation,
};

/// An instance repeats a denial for this long without asking Redis again.
const DENIAL_REMEMBERED: u64 = 100;
/// A waiter asks at least this often, with time for the answer.
const WAITER_ASKS: u64 = 400 + DEADLINE;

/// One limit that a caller asks for.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Ask {
    pub charge: Charge,
    /// The key's quota before any override. If the lookup has failed, this is what the last one gave.
    pub plan: Quota,
    pub lookup_failed: bool,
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
    /// The instance has counted it under this quota. There is a mark for each of the model's two counts.
    Memory {
        quota: Quota,
        marks: [u64; 2],
    },
}

pub(super) struct Call {
    pub instance: InstanceId,
    event: u64,
    started_at: u64,
    limits: Vec<Asked>,
}

struct Asked {
    ask: Ask,
    /// The quotas that were in force during the call. Only a waiter can have more than one.
    quotas: Vec<Quota>,
    is_blocked_by_name: bool,
    blocked_until: u64,
    /// Whether the policy decides it without Redis being asked.
    lacks_quota: bool,
    /// What the local policy could have done earlier in a call that takes several steps.
    earlier: Verdict,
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
        let clock = self.clock(id);
        let mut limits = Vec::new();
        for ask in asks {
            let counter = ask.charge.counter;
            let quota = self.quota_in_force(id, counter, ask.plan);
            let has_override = self.instances[id].overrides.is_live(counter, clock);
            if has_override || quota.debt_cap.is_some() {
                self.reach(if has_override { Path::UnderOverride } else { Path::AfterOverride });
            }
            let lacks_quota =
                ask.lookup_failed && !has_override && self.policy(counter) != FailurePolicy::Local;
            let instance = &mut self.instances[id];
            limits.push(Asked {
                ask: *ask,
                quotas: vec![quota],
                is_blocked_by_name: instance.overrides.blocks(counter, clock),
                blocked_until: instance.of(counter).block.must_hold_until,
                lacks_quota,
                earlier: Verdict::default(),
            });
        }
        self.calls.insert(event, Call { instance: id, event, started_at: self.now(), limits });
        event
    }

    /// Judges the outcome, and returns what the caller has paid.
    pub fn call_ended(&mut self, number: u64, outcome: &Outcome) -> Vec<Payment> {
        let Some(mut call) = self.calls.remove(&number) else { return Vec::new() };
        self.review_open_calls(call.instance);
        self.record(call.instance, "answers", &(number, outcome));
        self.review(&mut call, true);
        let mut payments = Vec::new();
        match outcome {
            Outcome::Allowed { limits, is_in_doubt } => {
                self.reach(Path::Admitted);
                for asked in &call.limits {
                    let seen = limits.iter().find(|seen| seen.name == asked.ask.charge.counter.name);
                    payments.extend(self.check_admission(&call, asked, seen, *is_in_doubt));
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
            }
            Outcome::Unavailable => self.check_unavailable(&call),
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
        for asked in &mut call.limits {
            let quota = self.quota_in_force(call.instance, asked.ask.charge.counter, asked.ask.plan);
            if asked.ask.max_wait.is_some() && !asked.quotas.contains(&quota) {
                asked.quotas.push(quota);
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
        for asked in &call.limits {
            instance.of(asked.ask.charge.counter).ledger.newest_quota = asked.quotas.last().copied();
        }
    }

    fn check_admission(
        &mut self,
        call: &Call,
        asked: &Asked,
        seen: Option<&Seen>,
        is_in_doubt: bool,
    ) -> Option<Payment> {
        let id = call.instance;
        let Charge { counter, cost, tenant } = asked.ask.charge;
        let blocked_until = asked.blocked_until.min(self.instances[id].of(counter).block.must_hold_until);
        let was_lifted = self.lifts.get(&counter).is_some_and(|lifted| *lifted > call.event);
        if asked.is_blocked_by_name || seen.is_some() && blocked_until > self.now() && !was_lifted {
            self.fail(
                Rule::Blocks,
                format!("instance {id} admits {counter:?}, which it knows to be blocked"),
            );
        }
        let paid = match seen {
            Some(seen) if seen.decided_by == DecidedBy::Redis => self.claim_answer(call, asked, seen),
            Some(seen) if seen.decided_by == DecidedBy::Lease => self.claim_lease(call, asked),
            Some(seen) => self.admit_locally(call, asked, seen, is_in_doubt),
            None if self.policy(counter) == FailurePolicy::Open
                && (asked.lacks_quota || self.is_faulty(call)) =>
            {
                self.reach(Path::FailsOpen);
                self.alarms.by_policy += 1;
                self.instances[id].of(counter).ledger.is_approximate = true;
                self.hold_slots(call, asked, false);
                return None;
            }
            None => None,
        };
        let Some((source, window)) = paid else {
            let text = format!(
                "instance {id} admitted a charge that no reply, lease or failure policy allows: {:?} under {:?}, with the reply {seen:?}",
                asked.ask, asked.quotas
            );
            self.fail(Rule::Admissions, text);
            return None;
        };
        let payment = Payment {
            counter,
            quota: asked.quotas[asked.quotas.len() - 1],
            tenant,
            cost,
            source,
            window,
            clock: self.clock(id),
        };
        self.served(id, &payment);
        self.hold_slots(call, asked, payment.is_from_redis());
        Some(payment)
    }

    fn hold_slots(&mut self, call: &Call, asked: &Asked, is_granted_by_redis: bool) {
        let Charge { counter, cost, tenant } = asked.ask.charge;
        if counter.name == Name::Slots {
            let tenant = tenant.map(|tenant| tenant.id);
            let permit = Permit {
                call: call.event,
                counter,
                tenant,
                cost,
                asked_at: call.started_at,
                is_granted_by_redis,
            };
            self.instances[call.instance].permits.push(permit);
        }
    }

    /// Finds an admission by Redis that no other caller has had.
    fn claim_answer(&mut self, call: &Call, asked: &Asked, seen: &Seen) -> Option<(Source, usize)> {
        let Charge { counter, cost, tenant } = asked.ask.charge;
        let is_faulty = self.is_faulty(call);
        let replies = &mut self.instances[call.instance].replies;
        let place = replies.iter().position(|reply| {
            let is_free = reply.event > call.event && reply.answer.row.admitted && !reply.is_claimed;
            let shows_the_same = tenant.is_some() || seen.remaining == reply.answer.remaining();
            is_free && answers(reply, asked, is_faulty) && shows_the_same
        })?;
        replies[place].is_claimed = true;
        let ran_at = replies[place].answer.ran_at;

        // A lease looks like any other admission, so units that were spent from a lease may have been taken off this one.
        let (earlier, later) = replies.split_at_mut(place);
        let grants = later.iter_mut().chain(earlier).filter(|reply| reply.answer.counter == counter);
        take_units(grants, cost).then(|| (Source::Redis, self.window_of(counter, ran_at)))
    }

    /// Takes the cost from the leases that Redis has granted within their term.
    fn claim_lease(&mut self, call: &Call, asked: &Asked) -> Option<(Source, usize)> {
        let Charge { counter, cost, .. } = asked.ask.charge;
        let quota = asked.quotas[0];
        let term = if quota.is_billing() { LEASE_TERM } else { LEASE_TERM.min(quota.period / 10) };
        let leases = self.instances[call.instance].replies.iter_mut().filter(|lease| {
            let is_same_quota = Quota { debt_cap: quota.debt_cap, ..lease.answer.quota } == quota;
            let is_same_window =
                !quota.is_billing() || window(lease.answer.ran_at) == window(call.started_at);
            lease.answer.counter == counter
                && is_same_quota
                && is_same_window
                && call.started_at < lease.sent_at + term
        });
        let is_covered = take_units(leases, cost);
        self.reach(Path::SpendsLease);
        is_covered.then(|| (Source::Lease, self.window_of(counter, call.started_at)))
    }

    fn admit_locally(
        &mut self,
        call: &Call,
        asked: &Asked,
        seen: &Seen,
        is_in_doubt: bool,
    ) -> Option<(Source, usize)> {
        let id = call.instance;
        let counter = asked.ask.charge.counter;
        if !self.decides_locally(call, asked) || !asked.earlier.may_admit {
            return None;
        }
        if counter.name != Name::PerInstance {
            self.reach(Path::AdmitsLocally);
            self.alarms.by_policy += 1;
        }
        let quota = self.latest_quota(call, asked);
        if quota.algorithm == Algorithm::Slots {
            return Some((Source::Memory { quota, marks: [0, 0] }, 0));
        }
        if !quota.is_long() {
            return Some((self.admit_in_memory(id, &asked.ask, &quota), 0));
        }
        // If the window has ended during the call, only the caller's reset time shows in which one it was admitted.
        let [at_start, at_end] =
            [call.started_at, self.now()].map(|time| window(self.instances[id].clock(time)));
        let window = if at_start == at_end { at_end } else { usize::from(seen.reset > DAY / 48) };
        Some((if is_in_doubt && !quota.is_billing() { Source::InDoubt } else { Source::Pending }, window))
    }

    fn check_denial(&mut self, call: &Call, seen: &Seen) {
        let id = call.instance;
        let Some(asked) = call.limits.iter().find(|asked| asked.ask.charge.counter.name == seen.name) else {
            return self
                .fail(Rule::Refusals, format!("a limit that was not asked has denied call {}", call.event));
        };
        if seen.blocked > 0 {
            self.reach(Path::BlockDenies);
        }
        let is_justified = match seen.decided_by {
            _ if asked.is_blocked_by_name => true,
            DecidedBy::Redis => self.has_denial(call, asked, seen),
            _ => self.is_behind_other_waiters(call, asked) || self.refuse_locally(call, asked, seen),
        };
        if !is_justified {
            self.fail(
                Rule::Refusals,
                format!(
                    "instance {id} has no reason to deny {:?} under {:?}: {seen:?}",
                    asked.ask, asked.quotas
                ),
            );
        }
    }

    fn has_denial(&mut self, call: &Call, asked: &Asked, seen: &Seen) -> bool {
        let now = self.now();
        let is_faulty = self.is_faulty(call);
        let is_denial = |reply: &&Reply| {
            let is_fresh = reply.event > call.event || reply.sent_at + DENIAL_REMEMBERED > call.started_at;
            let retry = reply.answer.row.retry;
            let aged = retry.map(|retry| retry.saturating_sub(now - reply.delivered_at));
            let has_own_wait = asked.ask.charge.tenant.is_some() || reply.answer.quota.is_billing();
            let has_same_wait = has_own_wait || (aged..=retry).contains(&seen.retry);
            !reply.answer.fits && answers(reply, asked, is_faulty) && is_fresh && has_same_wait
        };
        let Some(reply) = self.instances[call.instance].replies.iter().rfind(is_denial) else { return false };
        if reply.event < call.event {
            self.reach(Path::RememberedDenial);
        }
        true
    }

    /// A waiter is refused without Redis being asked if the line in front of it is too long. There is a line only after a denial.
    fn is_behind_other_waiters(&self, call: &Call, asked: &Asked) -> bool {
        let Some(max_wait) = asked.ask.max_wait.filter(|_| asked.ask.charge.counter.name != Name::Partner)
        else {
            return false;
        };
        let since = call.started_at - max_wait - DENIAL_REMEMBERED;
        let instance = &self.instances[call.instance];
        let is_denial = |reply: &Reply| {
            reply.answer.counter == asked.ask.charge.counter
                && !reply.answer.fits
                && reply.delivered_at >= since
        };
        instance.replies.iter().any(is_denial) || instance.is_troubled_since(since)
    }

    fn refuse_locally(&mut self, call: &Call, asked: &Asked, seen: &Seen) -> bool {
        let id = call.instance;
        let counter = asked.ask.charge.counter;
        if !self.decides_locally(call, asked) {
            return false;
        }
        self.reach(Path::RefusesLocally);
        let block = asked.quotas[0].block;
        if block > 0 && seen.blocked == block && asked.earlier.may_be_exceeded {
            self.reach(Path::BlockStartsInOutage);
            self.block_started(id, counter, block, call.started_at);
        } else if seen.blocked > 0 {
            self.reach(Path::BlockHoldsInOutage);
            return self.may_be_blocked(id, counter, call.started_at, seen.blocked);
        }
        asked.earlier.may_refuse
    }

    fn check_unavailable(&mut self, call: &Call) {
        for asked in &call.limits {
            let Charge { counter, cost, .. } = asked.ask.charge;
            let is_too_large = |quota: &Quota| {
                quota.could_fit(cost) && !quota.divided_by(self.setup.divisor).could_fit(cost)
            };
            if self.policy(counter) == FailurePolicy::Closed && (asked.lacks_quota || self.is_faulty(call)) {
                return self.reach(Path::FailsClosed);
            }
            if self.decides_locally(call, asked) && asked.quotas.iter().any(is_too_large) {
                return self.reach(Path::TooLargeForLocalQuota);
            }
        }
        self.fail(Rule::Refusals, format!("call {} is refused as unavailable, for no reason", call.event));
    }

    /// The quota of a call's last try.
    fn latest_quota(&self, call: &Call, asked: &Asked) -> Quota {
        match asked.ask.max_wait {
            Some(_) => self.quota_in_force(call.instance, asked.ask.charge.counter, asked.ask.plan),
            None => asked.quotas[0],
        }
    }

    /// The open policy acts as the local one when the instance is overloaded, which a fault can make it seem.
    fn decides_locally(&self, call: &Call, asked: &Asked) -> bool {
        let counter = asked.ask.charge.counter;
        let has_cause = asked.lacks_quota || self.is_faulty(call);
        counter.name == Name::PerInstance || has_cause && self.policy(counter) != FailurePolicy::Closed
    }

    fn is_faulty(&self, call: &Call) -> bool {
        self.instances[call.instance].is_troubled_since(call.started_at)
    }

    fn policy(&self, counter: Counter) -> FailurePolicy {
        self.setup.limits[&counter.name].policy
    }
}

/// Whether a reply is to this very charge. While a Cluster slot moves, which is a fault, a pool is charged without its tenant.
fn answers(reply: &Reply, asked: &Asked, is_faulty: bool) -> bool {
    let Charge { counter, cost, tenant } = asked.ask.charge;
    let answer = &reply.answer;
    (answer.operation, answer.counter, answer.cost) == (Operation::Charge, counter, cost)
        && asked.quotas.contains(&answer.quota)
        && (answer.tenant == tenant || answer.tenant.is_none() && is_faulty)
}

/// Takes units that no caller has had yet from the grants, in their order. Returns whether there were enough.
fn take_units<'a>(grants: impl Iterator<Item = &'a mut Reply>, mut units: u64) -> bool {
    for grant in grants {
        let taken = units.min(grant.unclaimed);
        grant.unclaimed -= taken;
        units -= taken;
    }
    units == 0
}
