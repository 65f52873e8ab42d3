//! Rule 1 as a caller sees it. Each admission must be backed by an answer that Redis gave to that instance under the right
//! quota, or else by the failure policy, and that only during a fault.

use tower_weir::{DecidedBy, FailurePolicy};

use super::{
    Checker, Rule,
    calls::{Asked, Call, Payment, Seen, Source, answers},
    instance::Reply,
    invoice::LEASE_TERM,
    slots::Permit,
    window,
};
use crate::{
    coverage::Path,
    model::{Algorithm, Name, Quota},
    schedule::Charge,
    setup::DAY,
};

impl Checker {
    pub(super) fn check_admission(
        &mut self,
        call: &Call,
        asked: &Asked,
        seen: Option<&Seen>,
        is_in_doubt: bool,
        unanswered: Option<usize>,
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
            Some(seen) => self.admit_locally(call, asked, seen, is_in_doubt, unanswered),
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
        unanswered: Option<usize>,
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
            return Some((Source::Memory { quota, refund_tags: [0, 0], is_sent_later: false }, 0));
        }
        if !quota.is_long() {
            self.instances[id].of(counter).ledger.is_approximate |= is_in_doubt;
            return Some((self.admit_in_memory(id, &asked.ask, &quota, is_in_doubt), 0));
        }
        // If the window has ended during the call, only the caller's reset time shows in which one it was admitted.
        let [at_start, at_end] =
            [call.started_at, self.now()].map(|time| window(self.instances[id].clock(time)));
        let window = if at_start == at_end { at_end } else { usize::from(seen.reset > DAY / 48) };
        let source = match unanswered {
            _ if asked.ask.is_guess => Source::Guess,
            Some(index) => Source::Unanswered(index),
            None if is_in_doubt && !quota.is_billing() => Source::InDoubt,
            None => Source::Pending,
        };
        if asked.ask.is_guess {
            self.reach(Path::UnknownPlan);
        }
        Some((source, window))
    }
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
