//! Rule 3: a ledger for each instance and counter, of what callers were served and what Redis has counted.

use tower_weir::Report;

use super::{
    Checker, InstanceId, Rule,
    calls::{Payment, Source},
    window,
};
use crate::{
    coverage::Path,
    model::{Answer, Counter, Name, Quota},
    setup::{BOUNDARY, DEADLINE},
    telemetry::LoggedUsage,
    wire::{Operation, Part, Request},
};

/// The longest time for which an instance holds a lease.
pub(super) const LEASE_TERM: u64 = 1000;

/// Each pair has the window before the boundary, and the one after it. A short rate has only the first.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// What was served and settled, less what Redis has counted.
    pub unsent: [i64; 2],
    /// The same, as far as the replies have told the instance.
    pub unconfirmed: [i64; 2],
    /// The settlements that the instance tries to send at once, and counts only when that has failed.
    recent: Vec<Adjustment>,
    /// The sums of the charges and of the refunds that are on the network.
    charges_in_flight: i64,
    refunds_in_flight: i64,
    /// Something has happened after which a limit other than a billing period may be off.
    pub is_approximate: bool,
    /// A fast clock has dated usage up to this time in the later window, and Redis has counted it in the earlier one.
    counted_early_until: Option<u64>,
    /// When each request began, and its quota.
    pub plans: Vec<(u64, Quota)>,
}

#[derive(Debug)]
struct Adjustment {
    units: i64,
    window: usize,
    made_at: u64,
    /// By this time it has been sent, or its first try has failed.
    until: u64,
    is_dated: bool,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Made,
    Counted,
    Confirmed,
}

impl Ledger {
    pub fn add(&mut self, window: usize, units: i64) {
        self.unsent[window] += units;
        self.unconfirmed[window] += units;
    }

    /// By how much the instance's own sum can be below and above `unconfirmed`, because some calls have not ended yet.
    pub fn undecided(&self, now: u64) -> [i64; 2] {
        let recent = || self.recent.iter().filter(|one| one.until >= now).map(|one| one.units);
        let charges: i64 = recent().filter(|units| *units > 0).sum();
        let refunds: i64 = recent().filter(|units| *units < 0).sum();
        [charges + self.charges_in_flight, self.refunds_in_flight - refunds]
    }

    /// Moves the newest such adjustment on to the next `stage`, and returns the window in which it was made. Its call does not
    /// say that, as Redis is to count it in the current window. An older one that is not sent too has failed its first try.
    fn advance_undated(&mut self, units: i64, sent_at: u64, stage: Stage) -> Option<usize> {
        let mut undated = self.recent.iter_mut().filter(|one| !one.is_dated && one.stage < stage);
        let adjustment =
            undated.rfind(|one| one.units == units && (one.made_at..=one.until).contains(&sent_at))?;
        adjustment.stage = stage;
        Some(adjustment.window)
    }
}

impl Checker {
    /// The real cost of a reservation is given. Its extensions follow it in `payments`, and a refund undoes the latest first.
    pub fn settled(&mut self, id: InstanceId, payments: &[Payment], cost: u64) {
        let paid: u64 = payments.iter().map(|payment| payment.cost).sum();
        let Some(latest) = payments.last() else { return };
        self.record(id, "settles", &(latest.counter, paid, cost));
        if cost > paid {
            self.reach(Path::SettleAbove);
            self.correct(id, latest, (cost - paid) as i64);
        }
        let mut refund = paid.saturating_sub(cost);
        for payment in payments.iter().rev() {
            let units = refund.min(payment.cost);
            if units > 0 {
                self.reach(Path::SettleBelow);
                self.settled_under_block(id, payment.counter);
                self.correct(id, payment, -(units as i64));
            }
            refund -= units;
        }
    }

    /// The application records or refunds units, which were used at the time `made_at` on its own clock.
    pub fn recorded(&mut self, id: InstanceId, counter: Counter, units: i64, made_at: Option<u64>) {
        self.record(id, "records", &(counter, units, made_at));
        let now = self.clock(id);
        if made_at.is_some_and(|time| window(time) < window(now)) {
            self.reach(Path::MadeInEarlierWindow);
        }
        self.send_soon(
            id,
            counter,
            units,
            self.window_of(counter, made_at.unwrap_or(now)),
            made_at.is_some(),
        );
    }

    /// An instance has flushed and exits, or is killed while it reports that nothing is pending.
    pub fn check_ledgers(&mut self, id: InstanceId, logged: &[LoggedUsage]) {
        self.check_doubts(id, logged);
        for usage in logged {
            self.record(id, "logs", &(usage.counter, usage.units, usage.is_in_doubt));
            self.reach(Path::UsageLogged);
            self.alarms.may_give_up = true;
            let window = self.window_of(usage.counter, usage.time);
            let units = if self.is_counted_already(usage) { 0 } else { usage.units };
            let ledger = &mut self.instances[id].of(usage.counter).ledger;
            ledger.unsent[window] -= units;
            ledger.is_approximate |= usage.is_in_doubt;
        }
        let instance = &self.instances[id];
        let mut wrong = Vec::new();
        for (counter, knowledge) in &instance.counters {
            let Ledger { unsent, is_approximate, charges_in_flight, refunds_in_flight, .. } =
                knowledge.ledger;
            let is_approximate = is_approximate || charges_in_flight + refunds_in_flight > 0;
            let quota = self.setup.limits[&counter.name].quota;
            let is_exact = match counter.name {
                Name::Slots | Name::Shadow | Name::PerInstance => false,
                _ if quota.is_billing() => true,
                _ if quota.catches_up() => !is_approximate,
                // A short rate's settlements from an outage are not sent later.
                _ => !is_approximate && instance.troubled_until.is_none(),
            };
            // Usage of an hour that has ended is of no use to anybody.
            let first = if counter.name == Name::Hour { window(self.now().max(self.clock(id))) } else { 0 };
            for (window, units) in ["first", "second"].into_iter().zip(unsent).skip(first) {
                if is_exact && units != 0 {
                    let side = if units > 0 { "fewer" } else { "more" };
                    let Counter { name, key } = counter;
                    let units = units.abs();
                    wrong.push(format!("{units} {side} for {name:?} key {key} in its {window} window"));
                }
            }
        }
        if !wrong.is_empty() {
            self.fail(
                Rule::Invoice,
                format!("Redis counted other units than instance {id} served: {}", wrong.join(", and ")),
            );
        }
    }

    /// An instance is killed, so whatever it had not sent is lost.
    pub fn killed(&mut self) {
        self.reach(Path::Kill);
        self.alarms.may_give_up = true;
    }

    /// Compares what the application reads for its invoices with the model, which has had every operation that Redis ran.
    pub fn check_invoice(
        &mut self,
        counter: Counter,
        reports: [Report; 2],
        credits_spent: u64,
        is_listed: bool,
    ) {
        let invoice = reports.each_ref().map(|report| [report.units(), report.credits(), report.restored()]);
        let expected = self.store.invoice(counter);
        if (invoice, credits_spent) != expected {
            let text =
                format!("the invoice of {counter:?} is {:?}, not {expected:?}", (invoice, credits_spent));
            self.fail(Rule::Invoice, text);
        }
        if !is_listed && expected != Default::default() {
            self.fail(Rule::Invoice, format!("{counter:?} is missing from the list of keys"));
        }
    }

    pub(super) fn adjustment_sent(&mut self, id: InstanceId, request: &Request) {
        self.add_in_flight(id, request, 1);
        let part = &request.parts[0];
        let (Some(counter), Some(units)) = (part.counter(), request.adjustment(part)) else { return };
        let now = self.now();
        if counter.name == Name::Slow && self.instances[id].of(counter).local.has_counted_in_memory {
            self.reach(Path::RateCatchUp);
        }
        let ledger = &self.instances[id].of(counter).ledger;
        let is_catch_up = part.dated.is_some()
            && !ledger.recent.iter().any(|one| one.is_dated && one.units == units && one.until >= now);
        if !is_catch_up || units < 0 || request.once.is_some() || counter.name == Name::Leased {
            return;
        }
        // The plan is chosen when the usage is queued, which can be a deadline before it is sent.
        let newest = ledger.plans.iter().rposition(|(began_at, _)| began_at + 2 * DEADLINE < now);
        let is_old = newest.is_some_and(|newest| {
            let since = ledger.plans[newest].0.saturating_sub(DEADLINE);
            ledger
                .plans
                .iter()
                .all(|(began_at, plan)| *began_at < since || *plan != part.quota && plan.credits > 0)
        });
        if part.quota.credits > 0 && is_old {
            self.fail(
                Rule::Invoice,
                format!("instance {id} sends usage under a plan that it knows to be old: {part:?}"),
            );
        }
        let is_earlier = part.dated.is_some_and(|[first, _]| window(first) < window(now));
        self.reach(if is_earlier { Path::CatchUpInEarlierWindow } else { Path::CatchUp });
    }

    pub(super) fn adjustment_ended(&mut self, id: InstanceId, request: &Request) {
        self.add_in_flight(id, request, -1);
    }

    /// Only a billing period must be exact. Any other limit gives up an adjustment that may have run, and says so.
    pub(super) fn adjustment_lost(&mut self, id: InstanceId, request: &Request) {
        for part in &request.parts {
            let Some(counter) = part.counter().filter(|_| !part.quota.is_billing()) else { continue };
            let window = self.window_of(counter, part.dated.map_or(self.clock(id), |[first, _]| first));
            let knowledge = self.instances[id].of(counter);
            knowledge.ledger.is_approximate = true;
            if let Some(units) = request.adjustment(part) {
                let units = units * request.count as i64;
                knowledge.ledger.unconfirmed[window] -= units;
                knowledge.local.maybe_in_doubt += units.max(0);
                self.alarms.adjustments_lost += request.count as u64;
            }
        }
    }

    /// Redis has run one part of one request. Returns the window and the units by which that has changed its counter.
    pub(super) fn units_counted(
        &mut self,
        id: InstanceId,
        part: &Part,
        answer: &Answer,
        sent_at: u64,
    ) -> Option<(usize, i64)> {
        if answer.shortfall > 0 && !self.damaged.contains(&answer.counter) {
            self.fail(Rule::Invoice, format!("a refund has not found all its units: {answer:?}"));
        }
        let (window, units) = self.units_of(id, part, answer, sent_at, Stage::Counted)?;
        self.instances[id].of(answer.counter).ledger.unsent[window] -= units;
        Some((window, units))
    }

    /// The instance has learned that Redis has run it.
    pub(super) fn units_confirmed(&mut self, id: InstanceId, part: &Part, answer: &Answer, sent_at: u64) {
        if let Some([first, last]) =
            part.dated.filter(|_| answer.operation == Operation::Force && answer.quota.is_billing())
            && window(answer.ran_at) < window(first)
        {
            self.instances[id].of(answer.counter).ledger.counted_early_until = Some(last);
        }
        // What an hour's counter grants and no caller gets is not given back, so the instance has nothing to remember.
        let is_forgotten = answer.row.admitted && !answer.quota.is_billing();
        if let Some((window, units)) =
            self.units_of(id, part, answer, sent_at, Stage::Confirmed).filter(|_| !is_forgotten)
        {
            self.instances[id].of(answer.counter).ledger.unconfirmed[window] -= units;
        }
    }

    /// A caller is served.
    pub(super) fn served(&mut self, id: InstanceId, payment: &Payment) {
        let is_billing = self.setup.limits[&payment.counter.name].quota.is_billing();
        let knowledge = self.instances[id].of(payment.counter);
        let units = payment.cost as i64;
        match payment.source {
            Source::Redis if !is_billing => knowledge.ledger.unsent[payment.window] += units,
            Source::Redis | Source::Lease | Source::Pending => knowledge.ledger.add(payment.window, units),
            Source::InDoubt => {
                knowledge.ledger.is_approximate = true;
                knowledge.local.in_doubt[payment.window] += units;
            }
            Source::Unanswered(index) => self.serve_unanswered(id, index, payment.window, units),
            Source::Guess => {
                knowledge.ledger.add(payment.window, units);
                knowledge.local.guessed[payment.window] += units;
                knowledge.local.without_plan += units;
            }
            Source::Memory { is_sent_later: true, .. } => knowledge.ledger.add(0, units),
            Source::Memory { .. } => {}
        }
    }

    /// Deleting a counter ends its leases without a refund.
    pub(super) fn counter_deleted(&mut self, counter: Counter) {
        self.instances.iter_mut().for_each(|instance| instance.of(counter).ledger.is_approximate = true);
    }

    /// The ledger's window for units that were used at this time.
    pub(super) fn window_of(&self, counter: Counter, time: u64) -> usize {
        if self.setup.limits[&counter.name].quota.is_long() { window(time) } else { 0 }
    }

    fn correct(&mut self, id: InstanceId, payment: &Payment, units: i64) {
        let Payment { counter, source, .. } = *payment;
        let mut window = if units < 0 { payment.window } else { self.window_of(counter, self.clock(id)) };
        let is_pending = match source {
            Source::Unanswered(index) => self.instances[id].receipts.charges[index].counted_in.is_none(),
            _ => matches!(source, Source::Pending),
        };
        if is_pending
            && units < 0
            && self.instances[id].of(counter).ledger.counted_early_until >= Some(payment.clock)
        {
            window = 0;
        }
        match source {
            Source::Memory { is_sent_later, .. } => {
                self.settled_in_memory(id, payment, units);
                if is_sent_later {
                    self.instances[id].of(counter).ledger.add(0, units);
                }
            }
            Source::Unanswered(index) if units < 0 && window == payment.window => {
                self.serve_unanswered(id, index, window, units)
            }
            Source::Guess => {
                let knowledge = self.instances[id].of(counter);
                knowledge.ledger.add(window, units);
                knowledge.local.guessed[window] += units;
                knowledge.local.without_plan += units.abs();
            }
            Source::InDoubt if units < 0 => self.instances[id].of(counter).local.refund_in_doubt(units),
            Source::InDoubt | Source::Pending | Source::Unanswered(_) => {
                self.instances[id].of(counter).ledger.add(window, units)
            }
            Source::Redis => self.send_soon(id, counter, units, window, units < 0),
            Source::Lease => {
                self.send_soon(id, counter, units, window, units < 0);
                let mut replies = self.instances[id].replies.iter_mut().rev();
                if let Some(lease) =
                    replies.find(|reply| reply.answer.counter == counter && reply.answer.row.admitted)
                {
                    lease.unclaimed += units.min(0).unsigned_abs();
                }
            }
        }
    }

    fn send_soon(&mut self, id: InstanceId, counter: Counter, units: i64, window: usize, is_dated: bool) {
        let now = self.now();
        let is_long = self.setup.limits[&counter.name].quota.catches_up();
        // A refund can go back into its lease, and reaches Redis when that ends.
        let held_for = if counter.name == Name::Leased && units < 0 { LEASE_TERM } else { 0 };
        let ledger = &mut self.instances[id].of(counter).ledger;
        ledger.add(window, units);
        ledger.recent.push(Adjustment {
            units,
            window,
            made_at: now,
            until: now + held_for + DEADLINE,
            is_dated,
            stage: Stage::Made,
        });
        self.alarms.may_give_up |= !is_long && self.setup.has_network_faults;
    }

    /// The window and the units by which an answer has changed its counter.
    fn units_of(
        &mut self,
        id: InstanceId,
        part: &Part,
        answer: &Answer,
        sent_at: u64,
        stage: Stage,
    ) -> Option<(usize, i64)> {
        let units = match answer.operation {
            Operation::Charge if answer.row.admitted => {
                return Some((self.window_of(answer.counter, answer.ran_at), answer.cost as i64));
            }
            Operation::Force => answer.cost as i64,
            Operation::Refund => -(answer.cost as i64),
            _ => return None,
        };
        let window = match part.dated {
            Some([first, _]) => self.window_of(answer.counter, first),
            None => {
                let served_in =
                    self.instances[id].of(answer.counter).ledger.advance_undated(units, sent_at, stage);
                served_in.unwrap_or(self.window_of(answer.counter, BOUNDARY))
            }
        };
        Some((window, units))
    }

    fn add_in_flight(&mut self, id: InstanceId, request: &Request, sign: i64) {
        let part = &request.parts[0];
        let (Some(counter), Some(units)) = (part.counter(), request.adjustment(part)) else { return };
        let ledger = &mut self.instances[id].of(counter).ledger;
        let sum = if units > 0 { &mut ledger.charges_in_flight } else { &mut ledger.refunds_in_flight };
        *sum += sign * units.abs() * request.count as i64;
    }
}
