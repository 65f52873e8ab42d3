//! Rule 2 as a caller sees it. Each refusal must be backed by an answer that Redis gave to that instance under the right
//! quota, or else by the failure policy, and that only during a fault.

use tower_weir::{DecidedBy, FailurePolicy};

use super::{
    Checker, Rule,
    calls::{Asked, Call, Seen, answers},
    instance::Reply,
};
use crate::{
    coverage::Path,
    model::{Name, Quota},
    schedule::Charge,
};

/// An instance repeats a denial for this long without asking Redis again.
const DENIAL_REMEMBERED: u64 = 100;

impl Checker {
    pub(super) fn check_denial(&mut self, call: &Call, seen: &Seen) {
        let id = call.instance;
        let Some(asked) = call.limits.iter().find(|asked| asked.ask.charge.counter.name == seen.name) else {
            return self
                .fail(Rule::Refusals, format!("a limit that was not asked has denied call {}", call.event));
        };
        if seen.blocked > 0 {
            self.reach(Path::BlockDenies);
        }
        let is_justified = match seen.decided_by {
            _ if asked.may_be_blocked_by_name => true,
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
            self.breach_started(id, counter);
        } else if seen.blocked > 0 {
            self.reach(Path::BlockHoldsInOutage);
            return self.may_be_blocked(id, counter, call.started_at, seen.blocked);
        }
        asked.earlier.may_refuse
    }

    pub(super) fn check_unavailable(&mut self, call: &Call) {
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
}
