//! A model of the local policy, which is given the same replies as the instance.
//!
//! Some things cannot be seen from outside an instance, such as whether a settlement is still on its first try. The model then
//! keeps both the least and the most that the instance can have counted. An admission must fit the first, and a refusal must
//! not fit the second.

use std::collections::BTreeMap;

use super::{
    Checker, InstanceId,
    calls::{Ask, Payment, Source},
    instance::Knowledge,
    invoice::LEASE_TERM,
    window,
};
use crate::{
    coverage::Path,
    model::{Algorithm, Answer, Balance, Counter, Name, Quota, Rate, tenant_fits},
    setup::{BOUNDARY, DEADLINE, TENANTS},
    wire::Operation,
};

#[derive(Default)]
pub(super) struct LocalState {
    /// For a long window, what Redis last said, and of which window.
    last_known: Option<(Balance, usize)>,
    /// When the call was sent that said so, and when its answer came.
    asked_at: u64,
    heard_at: u64,
    /// For a slow rate, the units that were used then, and until when that holds.
    rate_used: Option<(u64, u64)>,
    pub has_counted_in_memory: bool,
    /// For each window, the units that were admitted under the rule's own quota. Until the plan is known, they do not
    /// count under any other.
    pub guessed: [i64; 2],
    pub without_plan: i64,
    may_have_forgotten_guesses: bool,
    /// The application has reset the key since. Or the answer was under a block, and so did not say which hour its count is of.
    may_be_forgotten: bool,
    /// For each window, the units that Redis may have had, and that count here until its next answer.
    pub in_doubt: [i64; 2],
    pub maybe_in_doubt: i64,
    /// The units that were pending when the application reset the key. They no longer count here, but some are still sent.
    maybe_reset: i64,
    /// For a short rate, what the instance has counted by itself.
    min_usage: Rate,
    max_usage: Rate,
    /// Redis has said that a block is gone. If it was lifted, the key may have been reset, so the instance may forget what it has
    /// counted. It finds that out by this time.
    may_forget_until: u64,
    /// The same for outbound calls, by the number of instances that the rate is divided among.
    paced: BTreeMap<u64, Rate>,
    /// For each tenant, the denial by Redis that the instance must still repeat, and those that it may.
    certain_denials: BTreeMap<Option<u8>, Denial>,
    possible_denials: Vec<(Option<u8>, Denial)>,
}

#[derive(Clone, Copy)]
struct Denial {
    cost: u64,
    quota: Quota,
    until: u64,
}

/// What the local policy can rightly do with a charge.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Verdict {
    pub may_admit: bool,
    pub may_refuse: bool,
    /// The usage alone is reason to refuse, so a block can start.
    pub may_be_exceeded: bool,
}

impl Verdict {
    pub fn or(self, other: Self) -> Self {
        Self {
            may_admit: self.may_admit || other.may_admit,
            may_refuse: self.may_refuse || other.may_refuse,
            may_be_exceeded: self.may_be_exceeded || other.may_be_exceeded,
        }
    }
}

impl LocalState {
    pub fn refund_in_doubt(&mut self, units: i64) {
        self.in_doubt = self.in_doubt.map(|in_doubt| (in_doubt + units).max(0));
        self.maybe_in_doubt -= units;
    }

    /// Takes in an answer for a short rate. Unless it `is_certain`, the instance may not have taken it in.
    fn hear(&mut self, answer: &Answer, tenant: Option<u8>, now: u64, is_certain: bool) {
        let is_denial = answer.operation == Operation::Charge && !answer.fits && answer.row.blocked == 0;
        if let Some(retry) = answer.row.retry.filter(|_| is_denial) {
            // A tenant must also wait for its own usage to fade, which takes as long as a refill at most.
            let refill = (answer.quota.burst * answer.quota.period).div_ceil(answer.quota.limit);
            let longest = if tenant.is_some() { retry.max(refill + 1) } else { retry };
            let denial = Denial { cost: answer.cost, quota: answer.quota, until: now + longest };
            if is_certain {
                self.possible_denials.retain(|(known, _)| *known != tenant);
                self.certain_denials.insert(tenant, Denial { until: now + retry, ..denial });
            } else {
                self.certain_denials.remove(&tenant);
            }
            self.possible_denials.push((tenant, denial));
            return;
        }
        // A denial ends when its cost fits again.
        let room = answer.remaining() + if answer.row.admitted { answer.cost } else { 0 };
        self.certain_denials.retain(|known, denial| *known != tenant || denial.cost > room);
        if is_certain && answer.counter.name != Name::Pool {
            self.possible_denials.retain(|(_, denial)| denial.cost > room);
        }
        // Once Redis counts again, the instance's own count is over.
        let clear = |usage: &mut Rate| {
            usage.clear();
            tenant.inspect(|tenant| usage.clear_tenant(*tenant));
        };
        if answer.row.admitted {
            clear(&mut self.min_usage);
        }
        if answer.row.admitted && is_certain {
            clear(&mut self.max_usage);
        }
    }
}

impl Checker {
    /// `call` is the call that asks.
    pub(super) fn local_verdict(&mut self, id: InstanceId, call: u64, ask: &Ask, quota: &Quota) -> Verdict {
        let [may_admit, must_admit] = match quota.algorithm {
            Algorithm::Slots => self.slots_fit(id, call, ask, quota),
            _ if ask.is_guess => self.guess_fits(id, call, ask, quota),
            _ if quota.is_long() => self.long_window_fits(id, call, ask, quota),
            _ => self.rate_fits(id, ask, quota),
        };
        let now = self.now();
        let tenant = ask.charge.tenant.map(|tenant| tenant.id);
        let holds = |denial: &Denial| {
            let is_no_larger = quota.limit <= denial.quota.limit && quota.burst <= denial.quota.burst;
            now < denial.until && ask.charge.cost >= denial.cost && is_no_larger
        };
        let local = &self.instances[id].of(ask.charge.counter).local;
        let must_deny = local.certain_denials.get(&tenant).is_some_and(holds);
        let may_deny = local.possible_denials.iter().any(|(known, denial)| *known == tenant && holds(denial));
        Verdict {
            may_admit: may_admit && !must_deny,
            may_refuse: !must_admit || may_deny || self.may_be_blocked(id, ask.charge.counter, now, 1),
            may_be_exceeded: !must_admit,
        }
    }

    /// Counts a short rate's charge in the instance's memory, and returns where it went.
    pub(super) fn admit_in_memory(
        &mut self,
        id: InstanceId,
        ask: &Ask,
        quota: &Quota,
        is_in_doubt: bool,
    ) -> Source {
        let clock = self.clock(id);
        let [fewest, most] = self.instances_that_divide(id, ask);
        let is_sent_later = quota.catches_up() && !is_in_doubt;
        let quota = quota.divided_by(fewest);
        let charge = ask.charge;
        let local = &mut self.instances[id].of(charge.counter).local;
        local.has_counted_in_memory = true;
        if charge.counter.name == Name::Partner && most > 1 {
            if fewest == most {
                let paced = paced(&ask.plan, most, charge.cost);
                local.paced.entry(most).or_default().take(&paced, clock, charge.cost, None);
            }
            self.reach(Path::PacesOutboundCalls);
            return Source::Memory { quota, refund_tags: [0, 0], is_sent_later };
        }
        let refund_tags = [&mut local.min_usage, &mut local.max_usage]
            .map(|usage| usage.take(&quota, clock, charge.cost, charge.tenant));
        Source::Memory { quota, refund_tags, is_sent_later }
    }

    pub(super) fn settled_in_memory(&mut self, id: InstanceId, payment: &Payment, units: i64) {
        let Source::Memory { quota, refund_tags, .. } = payment.source else { return };
        let clock = self.clock(id);
        let local = &mut self.instances[id].of(payment.counter).local;
        for (usage, refund_tag) in [&mut local.min_usage, &mut local.max_usage].into_iter().zip(refund_tags) {
            if units > 0 {
                usage.take(&quota, clock, units as u64, payment.tenant);
            } else {
                usage.refund(&quota, clock, units.unsigned_abs(), refund_tag, payment.tenant);
            }
        }
    }

    /// Of equal requests that travel as one, the instance need only take in the last.
    pub(super) fn local_policy_hears(
        &mut self,
        id: InstanceId,
        answer: &Answer,
        sent_at: u64,
        is_last: bool,
    ) {
        let now = self.now();
        let was_blocked = self.may_be_blocked(id, answer.counter, now, 1);
        let local = &mut self.instances[id].of(answer.counter).local;
        if answer.operation == Operation::Report || answer.quota.algorithm == Algorithm::Slots {
            return;
        }
        local.asked_at = sent_at;
        local.heard_at = now;
        if answer.counter.name == Name::Slow && answer.row.blocked == 0 {
            let is_denial = answer.operation == Operation::Charge && !answer.fits;
            let lasts = answer.row.retry.filter(|_| is_denial).unwrap_or(answer.reset);
            local.rate_used = Some((answer.row.used.min(answer.quota.burst), now + lasts));
            local.may_be_forgotten = false;
        }
        // The instance forgets its own count once Redis has all of it.
        if answer.quota.catches_up() && matches!(answer.operation, Operation::Force | Operation::Refund) {
            local.min_usage.clear();
        }
        if answer.quota.is_long() {
            local.last_known = Some((answer.balance(), window(answer.ran_at)));
            local.may_be_forgotten = answer.counter.name == Name::Hour
                && answer.row.blocked > 0
                && (BOUNDARY..BOUNDARY + 65_000).contains(&now);
            local.in_doubt = [0, 0];
            local.maybe_in_doubt = 0;
            return;
        }
        if was_blocked && answer.operation == Operation::Peek && answer.row.blocked == 0 {
            local.may_forget_until = now + DEADLINE;
        }
        // While a Cluster slot moves, a pool is charged without its tenant, so the answer can be for any of them.
        if answer.counter.name == Name::Pool && answer.tenant.is_none() {
            (0..TENANTS).for_each(|tenant| local.hear(answer, Some(tenant), now, false));
        }
        local.hear(answer, answer.tenant.map(|tenant| tenant.id), now, is_last);
    }

    /// An answer from a receipt counts unless a later call has been answered.
    pub(super) fn local_policy_resolves(&mut self, id: InstanceId, answer: &Answer, sent_at: u64) {
        if sent_at >= self.instances[id].of(answer.counter).local.asked_at {
            self.local_policy_hears(id, answer, sent_at, true);
        }
    }

    /// An instance has read that a key was reset at this `time`.
    pub(super) fn reset_read(&mut self, id: InstanceId, counter: Counter, time: u64, is_in_time: bool) {
        let local = &mut self.instances[id].of(counter).local;
        local.may_be_forgotten = true;
        local.may_have_forgotten_guesses = true;
        local.maybe_in_doubt += std::mem::take(&mut local.in_doubt).iter().sum::<i64>();
        local.min_usage.clear();
        local.certain_denials.clear();
        if is_in_time && local.heard_at < time {
            local.last_known = local.last_known.map(|(known, window)| (Balance { used: 0, ..known }, window));
            local.rate_used = None;
        }
    }

    /// The application has asked its own instance to reset a key, which then starts afresh there, even in an outage.
    pub fn reset_called(&mut self, id: InstanceId, counter: Counter) {
        self.unblock_called(id, counter);
        let now = self.now();
        let Knowledge { local, ledger, .. } = self.instances[id].of(counter);
        let undecided: i64 = ledger.undecided(now).iter().sum();
        local.maybe_reset += ledger.unconfirmed.iter().map(|units| units.abs()).sum::<i64>() + undecided;
        local.maybe_in_doubt += std::mem::take(&mut local.in_doubt).iter().sum::<i64>();
        local.may_be_forgotten = true;
        local.may_have_forgotten_guesses = true;
        local.may_forget_until = now + 4 * DEADLINE;
        ledger.is_approximate = true;
        self.forget_after_lifted_blocks(id);
    }

    /// Any reply can be the one that shows an instance that a block was lifted.
    pub(super) fn forget_after_lifted_blocks(&mut self, id: InstanceId) {
        let now = self.now();
        let locals = self.instances[id].counters.values_mut().map(|knowledge| &mut knowledge.local);
        for local in locals.filter(|local| now <= local.may_forget_until) {
            local.min_usage.clear();
            local.certain_denials.clear();
        }
    }

    /// Redis has said how many instances make outbound calls. An instance believes a lower count only after some time, and
    /// ignores one that comes late.
    pub(super) fn callers_counted(&mut self, id: InstanceId, count: u64) {
        let may_be_late = self.is_troubled(id);
        let [fewest, most] = &mut self.instances[id].callers;
        *most = count.max(*most);
        *fewest = if may_be_late { count.min(*fewest) } else { count };
    }

    /// The fewest and the most instances among which the local policy can divide the quota.
    fn instances_that_divide(&self, id: InstanceId, ask: &Ask) -> [u64; 2] {
        match ask.charge.counter.name {
            Name::PerInstance => [1, 1],
            Name::Partner => self.instances[id].callers.map(|callers| callers.max(self.setup.divisor)),
            _ => [self.setup.divisor; 2],
        }
    }

    /// Whether the charge fits the least and the most that the instance can have counted.
    fn rate_fits(&mut self, id: InstanceId, ask: &Ask, quota: &Quota) -> [bool; 2] {
        let now = self.now();
        let clock = self.clock(id);
        let [fewest, most] = self.instances_that_divide(id, ask);
        let charge = ask.charge;
        let local = &self.instances[id].of(charge.counter).local;
        if charge.counter.name == Name::Partner && most > 1 {
            let fits = |usage: &Rate| usage.has_room(&paced(quota, most, charge.cost), clock, charge.cost);
            let may_fit = fewest < most || local.paced.get(&most).is_none_or(fits);
            return [may_fit && quota.could_fit(charge.cost), false];
        }
        let known = local.rate_used.filter(|(_, until)| now < *until);
        let room = known.map(|(used, _)| quota.burst.saturating_sub(used).div_ceil(fewest));
        let fits = [(&local.min_usage, room.filter(|_| !local.may_be_forgotten)), (&local.max_usage, room)]
            .map(|(usage, room)| {
                let quota = quota.divided_by(fewest).with_room_for(room.unwrap_or(u64::MAX));
                quota.could_fit(charge.cost) && usage.fits(&quota, clock, charge.cost, charge.tenant)
            });
        if room.is_some_and(|room| room < charge.cost) && self.is_troubled(id) {
            self.reach(Path::RateStartsFromLastKnown);
        }
        fits
    }

    fn guess_fits(&mut self, id: InstanceId, call: u64, ask: &Ask, quota: &Quota) -> [bool; 2] {
        let current = window(self.clock(id));
        let quota = quota.divided_by(self.setup.divisor);
        let asked = self.asked_by_others(id, call, ask.charge.counter);
        let local = &self.instances[id].of(ask.charge.counter).local;
        let used = local.guessed[current].max(0) as u64;
        // A refund of units from before a reset does not come off what the instance has counted since.
        let [least, most] =
            if local.may_have_forgotten_guesses { [0, local.without_plan as u64] } else { [used, used] };
        [least, most + asked].map(|used| quota.could_fit(used + ask.charge.cost))
    }

    fn slots_fit(&self, id: InstanceId, call: u64, ask: &Ask, quota: &Quota) -> [bool; 2] {
        let charge = ask.charge;
        let limit = quota.divided_by(self.setup.divisor).limit;
        [0, self.asked_by_others(id, call, charge.counter)].map(|asked| {
            let free = limit.saturating_sub(self.held(id, charge.counter, None) + asked);
            let is_within_share = charge.tenant.is_none_or(|tenant| {
                tenant_fits(
                    tenant,
                    self.held(id, charge.counter, Some(tenant.id)) + asked,
                    free,
                    charge.cost,
                    limit,
                )
            });
            charge.cost <= free && is_within_share
        })
    }

    fn long_window_fits(&mut self, id: InstanceId, call: u64, ask: &Ask, quota: &Quota) -> [bool; 2] {
        let now = self.now();
        let counter = ask.charge.counter;
        let current = window(self.clock(id));
        if current != window(now) {
            self.reach(Path::ClocksDisagreeOnWindow);
        }
        // Units that Redis has granted and no caller has got yet may be given back, but have not been so far.
        let held_for = if counter.name == Name::Leased { LEASE_TERM } else { DEADLINE };
        let replies = self.instances[id].replies.iter().filter(|reply| reply.answer.counter == counter);
        let held = replies
            .filter(|reply| reply.delivered_at + held_for + DEADLINE >= now)
            .map(|reply| reply.unclaimed);
        let unclaimed = (held.sum::<u64>() + self.asked_by_others(id, call, counter)) as i64;

        let divisor = self.setup.divisor;
        let knowledge = self.instances[id].of(counter);
        let [below, above] = knowledge.ledger.undecided(now);
        let LocalState {
            last_known,
            may_be_forgotten,
            in_doubt,
            maybe_in_doubt,
            maybe_reset,
            without_plan,
            ..
        } = knowledge.local;
        let in_doubt = in_doubt[current];
        let (known, known_window) = last_known.unwrap_or_default();
        let surely_known = if may_be_forgotten { Balance::default() } else { known };
        let [earlier, later] = knowledge.ledger.unconfirmed;

        [
            (surely_known, in_doubt - below - maybe_reset - without_plan),
            (known, in_doubt + maybe_in_doubt + above + unclaimed + maybe_reset + without_plan),
        ]
        .map(|(known, more)| {
            let usage_in =
                |window| Balance { used: if known_window >= window { known.used } else { 0 }, ..known };
            let in_redis = usage_in(current);
            let balance = if current == 0 {
                shifted(in_redis, quota, earlier + later + more)
            } else {
                // The window that has ended matters only for the credits that it has spent. An answer from the new window
                // does not say how many those are, so only Redis can tell whether a refund gives any back.
                let (ended, earlier) = match known_window {
                    0 => (known, earlier),
                    _ => (Balance { used: 0, ..known }, earlier.max(0)),
                };
                let credits_spent = shifted(ended, quota, earlier).credits_spent;
                shifted(Balance { credits_spent, ..in_redis }, quota, later + more)
            };
            let left = in_redis.available(quota);
            let for_the_others = left - left.div_ceil(divisor);
            ask.charge.cost + for_the_others <= balance.available(quota)
        })
    }
}

/// The balance after so many more units, or fewer.
fn shifted(balance: Balance, quota: &Quota, units: i64) -> Balance {
    if units >= 0 {
        return balance.charged(quota, units as u64);
    }
    let credits = balance.credits_refunded(quota, units.unsigned_abs(), balance.credits_spent);
    Balance {
        used: balance.used.saturating_sub(units.unsigned_abs() - credits),
        credits_spent: balance.credits_spent - credits,
    }
}

/// One instance's part of a rate for outbound calls. It is a bucket, so that fractions of a unit are not lost.
fn paced(quota: &Quota, instances: u64, cost: u64) -> Quota {
    let burst = if quota.algorithm == Algorithm::TokenBucket { quota.burst / instances } else { 0 };
    Quota {
        algorithm: Algorithm::TokenBucket,
        period: quota.period * instances,
        burst: burst.max(cost),
        ..*quota
    }
}
