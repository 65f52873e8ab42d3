//! Waits until a request's charges fit, where a decision would deny them. Outbound calls and rules with `max_wait` use this.
//!
//! Nothing is charged ahead of time. A waiter that is denied stands in that counter's queue, and only the first in a
//! queue asks again. So a waiter that gives up costs nothing, and a block that starts meanwhile holds them all.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};
use tokio::time::{Instant, timeout_at};

use super::{
    attempt::Attempt,
    decide::{Begun, Decision, Purpose, report},
    engine::Engine,
    handle::Limiter,
    outcome::{Allowed, DecidedBy, Denied, Receipt, Related, Usage, Which},
    queues::{Line, Waiter, is_for_pool_of_slots},
    resolved::{ResolvedCharge, ResolvedCharges},
    weights,
};
use crate::{
    algorithm::Reading,
    model::{Algorithm, Charge, Charges, FailurePolicy, Key, Limit, LocalArc},
    observe::Outcome,
};

impl Limiter {
    /// Waits until `key` has room under `limit`, and then charges it one unit.
    ///
    /// Waiters are served in order within an instance. Dropping one costs nothing, so put a timeout around it if you
    /// need one. It also waits out a leaky bucket's [delay](Allowed::delay). If Redis fails, the instances that were
    /// recently making such calls divide the rate among them, under the open policy too.
    ///
    /// ```
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
    /// # let limiter = Limiter::in_memory();
    /// let github = Limit::new("github", Quota::per_hour(5000));
    /// limiter.until_ready(&github, &Key::global()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the charge can never fit, or the store failed and the policy is closed.
    pub async fn until_ready(&self, limit: &Limit, key: &Key) -> Result<Allowed, Denied> {
        self.until_all_ready([Charge::new(limit, key)]).await
    }

    /// Waits as [`until_ready`](Self::until_ready) does until all the charges fit at once, and makes them.
    ///
    /// # Errors
    ///
    /// As for `until_ready`.
    pub fn until_all_ready<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Allowed, Denied>> + Send + use<'_, I> {
        let asked = Charges::from_iter(charges.into_iter().map(|charge| self.outbound(charge)));
        let terms = move || {
            let mut charges = self.attempt(asked.clone()).merged().charges;
            // A leaky bucket's own queue is paid for in advance, and no block reaches it. One place in it is enough to
            // keep the calls evenly spaced.
            for charge in charges.iter_mut().filter(|charge| is_leaky(charge)) {
                charge.replace_limit(charge.limit.with_queue_of_at_most(2 * charge.cost));
            }
            charges
        };
        async move {
            self.wake().await;
            let receipt = wait(self.engine(), terms(), &terms, MaxWait::Endless).await?;
            let allowed = Allowed::new(receipt, Related::default());
            if !allowed.delay().is_zero() {
                tokio::time::sleep(allowed.delay()).await;
            }
            Ok(allowed)
        }
    }

    /// An outbound limit belongs to another service, so it never fails open.
    fn outbound(&self, charge: Charge) -> Charge {
        match self.engine().policy_of(&charge.limit) {
            FailurePolicy::Open => Charge { limit: charge.limit.on_failure(FailurePolicy::Local), ..charge },
            _ => charge,
        }
    }
}

fn is_leaky(charge: &Charge) -> bool {
    charge.quota().algorithm() == Algorithm::LeakyBucket
}

impl Attempt<'_> {
    /// Shortens the `max_waits`, and the queue of each leaky bucket, so that together they take no longer than `patience`.
    pub(crate) fn hold_at_most(&mut self, patience: Duration, max_waits: &mut [(usize, Duration)]) {
        let does_both = !max_waits.is_empty() && self.charges.iter().any(|charge| is_leaky(charge));
        let each = if does_both { patience / 2 } else { patience };
        max_waits.iter_mut().for_each(|(_, wait)| *wait = each.min(*wait));
        for charge in self.charges.iter_mut().filter(|charge| is_leaky(charge)) {
            let quota = charge.quota();
            let drained = each.div_duration_f64(quota.period()) * quota.limit() as f64;
            charge.replace_limit(charge.limit.with_queue_of_at_most(drained as u64 + charge.cost));
        }
    }

    /// Starts on a request that may wait for some of its charges. `terms` gives them again, in the same order.
    pub(crate) fn wait(
        self,
        terms: impl Fn() -> ResolvedCharges + Send + Sync + 'static,
        max_wait: MaxWait,
        related: Related,
    ) -> Begun {
        let engine = self.engine.clone();
        let charges = self.charges;
        Begun::Waiting(Box::pin(async move {
            Ok(Allowed::new(wait(&engine, charges, &terms, max_wait).await?, related))
        }))
    }
}

/// The first in a queue asks at least this often, so that it sees a new quota, an override or a refund within a second.
const LONGEST_SLEEP: Duration = Duration::from_millis(400);
/// Nothing says when another instance will free a slot. Asking after a tenth of the time waited so far leaves the slot
/// idle for about a twentieth of a turn. The longest is well within the time for which Redis keeps a claim.
const SLOT_INTERVALS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(100));
const MAX_WIDTH: u64 = 256;

/// How long a request may wait.
pub(crate) enum MaxWait {
    Endless,
    /// For the charges that have these indices. For any other it does not wait.
    Each(Vec<(usize, Duration)>),
}

/// Gives a request's charges as they are now. A reload or an override may have changed them while it waited.
pub(crate) type Terms<'a> = &'a (dyn Fn() -> ResolvedCharges + Send + Sync);

struct Waiting<'a> {
    engine: &'a LocalArc<Engine>,
    terms: Terms<'a>,
    charges: ResolvedCharges,
    max_wait: MaxWait,
    start: Instant,
    waiter: Waiter<'a>,
    /// For each charge, the longest that its counter has made this request wait.
    imposed: SmallVec<[Duration; 1]>,
}

pub(crate) async fn wait(
    engine: &LocalArc<Engine>,
    charges: ResolvedCharges,
    terms: Terms<'_>,
    max_wait: MaxWait,
) -> Result<Receipt, Denied> {
    let imposed = smallvec![Duration::ZERO; charges.len()];
    let waiter = engine.queues.arrive();
    Waiting { engine, terms, charges, max_wait, start: Instant::now(), waiter, imposed }.run().await
}

impl Waiting<'_> {
    async fn run(mut self) -> Result<Receipt, Denied> {
        self.join_the_longest_queue()?;
        let purpose =
            if matches!(self.max_wait, MaxWait::Endless) { Purpose::TryOutbound } else { Purpose::Try };
        let mut losses = 1;
        let mut first_asked = None;
        loop {
            while !self.waiter.has_its_turn() {
                self.sleep(None).await?;
                self.read_terms();
            }
            self.yield_to_lighter_tenants().await?;
            let asked = Instant::now();
            let denied = match try_once(self.engine, self.tries(), purpose).await {
                Ok(receipt) => {
                    for usage in receipt.usages() {
                        self.waiter.leave(Line::of(&usage.charge), Some(width_after(usage, asked.elapsed())));
                        // Another tenant may now be the one that should ask next.
                        if is_for_pool_of_slots(&usage.charge) {
                            self.engine.queues.wake(&usage.charge);
                        }
                    }
                    return Ok(receipt);
                }
                Err(denied) => denied,
            };
            let waited = asked - *first_asked.get_or_insert(asked);
            let Some(room_at) = self.queue_up(&denied, asked, waited)? else {
                return self.give_up(denied).await;
            };
            if self.waiter.has_its_turn() {
                let shared = denied.violated().any(|usage| usage.decided_by == DecidedBy::Redis);
                let turn = room_at + if shared { jitter(room_at - asked, losses) } else { Duration::ZERO };
                losses += u32::from(turn <= asked + LONGEST_SLEEP);
                self.sleep(Some(turn.min(asked + LONGEST_SLEEP))).await?;
                self.read_terms();
            }
        }
    }

    /// Lets the tenants that hold fewer slots for their weight ask first, but only for a short time.
    async fn yield_to_lighter_tenants(&self) -> Result<(), Denied> {
        for charge in self.charges.iter().filter(|charge| self.waiter.stands_in(charge)) {
            let until = Instant::now() + SLOT_INTERVALS.1;
            let until = self.deadline(charge).map_or(until, |deadline| deadline.min(until));
            while Instant::now() < until && weights::should_yield(self.engine, charge) {
                self.sleep(Some(until)).await?;
            }
        }
        Ok(())
    }

    fn read_terms(&mut self) {
        self.charges = (self.terms)();
        self.imposed.resize(self.charges.len(), Duration::ZERO);
        self.waiter.keep_to(&self.charges);
    }

    /// The charges for one try, which starts no block.
    fn tries(&self) -> ResolvedCharges {
        let one = |charge: &ResolvedCharge| {
            let mut charge = charge.clone();
            if charge.limit.block_ms() > 0 {
                charge.replace_limit(charge.limit.without_block());
            }
            // The last try has no time left, and still needs the place that the earlier ones took.
            charge.is_waiting = self.waiter.stands_in(&charge)
                || self.deadline(&charge).is_none_or(|deadline| Instant::now() < deadline);
            charge
        };
        self.charges.iter().map(one).collect()
    }

    /// How long to sleep before asking again for slots, when the first try was refused so long ago.
    fn slot_interval(&self, charge: &Charge, waited: Duration) -> Duration {
        let (shortest, longest) = SLOT_INTERVALS;
        // A slot that this instance frees wakes its waiter.
        let holdings = self.engine.slots.holdings.as_ref().filter(|_| !charge.limit.is_per_instance());
        if holdings.is_none_or(|holdings| holdings.fills(charge)) {
            longest
        } else {
            (waited / 10).clamp(shortest, longest)
        }
    }

    /// A newcomer must not overtake. It takes only one place, as it would hold up any other queue while it waits here.
    fn join_the_longest_queue(&mut self) -> Result<(), Denied> {
        if !self.charges.iter().all(|charge| charge.quota().could_fit(charge.cost)) {
            return Ok(());
        }
        let may_wait = self.charges.iter().filter(|charge| self.deadline(charge) != Some(self.start));
        let turns = may_wait.filter_map(|charge| Some((self.engine.queues.earliest_turn(charge)?, charge)));
        let Some((turn, charge)) = turns.max_by_key(|(turn, _)| *turn) else { return Ok(()) };
        if !self.can_wait(charge, turn) {
            return Err(refuse(self.engine, charge, turn));
        }
        self.waiter.join(charge, None);
        Ok(())
    }

    /// Joins the queue of each counter that `denied`. Returns when to ask again, or nothing if waiting cannot help.
    fn queue_up(
        &mut self,
        denied: &Denied,
        asked: Instant,
        waited: Duration,
    ) -> Result<Option<Instant>, Denied> {
        let mut longest = None;
        for usage in denied.violated() {
            let Some(index) = self.charges.iter().position(|charge| charge.counter == usage.charge.counter)
            else {
                continue;
            };
            let (charge, Some(retry)) = (&self.charges[index], usage.retry_after()) else { return Ok(None) };
            let (min_wait, wait) = match usage.blocked_for() {
                None if charge.quota().is_concurrent() => {
                    (Duration::from_nanos(1), self.slot_interval(charge, waited))
                }
                _ => (retry, retry),
            };
            if !self.can_wait(charge, asked + min_wait) {
                return Ok(None);
            }
            let turn = self.engine.queues.earliest_turn(charge).filter(|_| !self.waiter.stands_in(charge));
            if let Some(turn) = turn.filter(|turn| !self.can_wait(charge, *turn)) {
                return Err(refuse(self.engine, charge, turn));
            }
            self.waiter.join(charge, Some(asked + min_wait));
            self.imposed[index] = self.imposed[index].max(wait);
            longest = longest.max(Some(wait));
        }
        // While another counter is waited for, a queue is held only for as long as it has itself held this request.
        // Any longer, and one slow key would stop a shared limit. Not at all, and a request that needs two would starve.
        let mut early = Duration::ZERO;
        for (charge, imposed) in self.charges.iter().zip(&self.imposed) {
            if longest > Some(*imposed) {
                self.waiter.leave(Line::of(charge), None);
                // It asks again that much before its turn, and so takes its place there again in time.
                early = early.max(*imposed);
            }
        }
        Ok(longest.map(|wait| asked + (wait - early)))
    }

    /// Sleeps until it is woken or the `time` has come. Fails if the request's time is up first.
    async fn sleep(&self, time: Option<Instant>) -> Result<(), Denied> {
        let queues = self.charges.iter().filter(|charge| self.waiter.stands_in(charge));
        let deadline = queues
            .filter_map(|charge| Some((self.deadline(charge)?, charge)))
            .min_by_key(|(deadline, _)| *deadline);
        let Some(until) = time.into_iter().chain(deadline.map(|(deadline, _)| deadline)).min() else {
            self.waiter.woken().await;
            return Ok(());
        };
        match (timeout_at(until, self.waiter.woken()).await, deadline) {
            // The first in the queue has one last try.
            (Err(_), Some((_, charge))) if time.is_none() => {
                Err(refuse(self.engine, charge, self.engine.queues.earliest_turn(charge).unwrap_or(until)))
            }
            _ => Ok(()),
        }
    }

    /// Ends with the store's denial, which now counts as one.
    async fn give_up(self, denied: Denied) -> Result<Receipt, Denied> {
        let blocks = |usage: &Usage| {
            self.charges
                .iter()
                .any(|charge| charge.counter == usage.charge.counter && charge.limit.block_ms() > 0)
        };
        if matches!(self.max_wait, MaxWait::Each(_)) && denied.violated().any(blocks) {
            return Decision::begin(self.engine.clone(), self.charges, Purpose::Enforce).finish().await;
        }
        for usage in denied.usages() {
            let outcome = if usage.is_violated() { Outcome::Denied } else { Outcome::NotCharged };
            report(self.engine, &usage.charge, &usage.reading, outcome, Purpose::Enforce);
            self.engine.note_refusal(&usage.charge, &usage.reading, usage.decided_by == DecidedBy::Redis);
        }
        Err(denied)
    }

    fn deadline(&self, charge: &Charge) -> Option<Instant> {
        let MaxWait::Each(waits) = &self.max_wait else { return None };
        let wait = waits.iter().find(|(index, _)| self.charges[*index].counter == charge.counter);
        Some(self.start + wait.map_or(Duration::ZERO, |(_, wait)| *wait))
    }

    fn can_wait(&self, charge: &Charge, turn: Instant) -> bool {
        let queues = &self.engine.queues;
        let places = self.engine.max_waiters;
        // One tenant must leave places for the others.
        let is_within_half = charge.tenant.is_none() || 2 * queues.length(charge) < places;
        let has_place = self.waiter.stands_in(charge) || queues.taken() < places && is_within_half;
        self.deadline(charge).is_none_or(|deadline| has_place && turn <= deadline)
    }
}

/// Asks the store. If the caller is dropped meanwhile, whatever that charged is given back.
async fn try_once(
    engine: &LocalArc<Engine>,
    charges: ResolvedCharges,
    purpose: Purpose,
) -> Result<Receipt, Denied> {
    charges.iter().for_each(|charge| engine.note_request(charge));
    let decided = Decision::begin(engine.clone(), charges, purpose).finish();
    let give_back =
        |decided: Result<Receipt, Denied>| decided.iter().for_each(|receipt| receipt.settle(Which::All, 0));
    engine.tasks.clone().finish_if_dropped(decided, give_back).await
}

/// One at a time keeps the order, but a queue then moves by only one for each round trip. Under a faster limit,
/// as many ask at once as it takes to keep up.
fn width_after(usage: &Usage, round_trip: Duration) -> usize {
    let quota = usage.charge.quota();
    let cost = usage.cost().max(1);
    let in_two_trips = 2.0 * round_trip.div_duration_f64(quota.period()) * quota.limit() as f64;
    (usage.remaining().min(in_two_trips as u64) / cost).clamp(1, MAX_WIDTH) as usize
}

/// All instances learn of the same free unit, and the quickest would get every one. So each comes a little late,
/// and the less so the more often it has lost.
fn jitter(wait: Duration, losses: u32) -> Duration {
    let max_delay = (wait / 16).min(Duration::from_millis(25));
    max_delay.mul_f64(0.5 + fastrand::f64() / 2.0) / losses.saturating_mul(losses)
}

/// The denial for a request whose `turn` would come too late, which no store has been asked for.
fn refuse(engine: &Engine, charge: &ResolvedCharge, turn: Instant) -> Denied {
    let retry = (turn.saturating_duration_since(Instant::now()).as_millis() as u64).max(1);
    let used = charge.quota().ceiling();
    let credits_spent = charge.quota().credits();
    let reading = Reading { retry, reset: retry, used, credits_spent, ..Reading::default() };
    report(engine, charge, &reading, Outcome::Denied, Purpose::Enforce);
    Denied::over_quota([Usage { charge: charge.clone(), reading, decided_by: DecidedBy::Local }].into())
}
