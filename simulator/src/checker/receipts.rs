//! Rule 3 for the calls on billing periods whose replies do not come in time, and for the records that have an id.

use std::collections::BTreeMap;

use super::{
    Checker, InstanceId, Rule,
    calls::{Asked, Call},
    commands::Command,
};
use crate::{
    coverage::Path,
    model::{Answer, Counter},
    server::Bytes,
    telemetry::LoggedUsage,
    wire::{Operation, Request},
};

#[derive(Default)]
pub(super) struct Receipts {
    /// The calls whose results have not reached the instance, by the numbers of their receipts.
    unresolved: BTreeMap<u64, Unresolved>,
    /// Every request's charge that has gone in such a call.
    pub charges: Vec<SentCharge>,
    /// For each counter, the units of the calls that had no receipt when they were resolved.
    void_units: BTreeMap<Counter, u64>,
    /// Those of them that ran, and whose receipt was evicted in a way that the instance could notice.
    evicted_units: BTreeMap<Counter, u64>,
}

struct Unresolved {
    command: Command,
    /// If it ran, the answers for each of its requests.
    ran: Option<Vec<Vec<Answer>>>,
    /// What it has counted: the counter, the window and the units.
    counted: Vec<(Counter, usize, i64)>,
    was_evicted: bool,
}

pub(super) struct SentCharge {
    receipt: u64,
    counter: Counter,
    cost: u64,
    sent_at: u64,
    /// Whether the call that it belongs to has ended.
    is_taken: bool,
    /// The units that the local policy has served for it, and its window.
    pub served: i64,
    pub local_window: usize,
    /// The window in which Redis has admitted it, and whether the instance has learned of that.
    pub counted_in: Option<usize>,
    pub is_confirmed: bool,
}

pub(super) struct OnceRecord {
    instance: InstanceId,
    is_counted: bool,
    is_confirmed: bool,
}

impl Checker {
    pub(super) fn receipt_sent(&mut self, id: InstanceId, command: &Command) {
        let is_billed = |request: &Request| request.once.is_none() && billed_parts(request).next().is_some();
        let Some(number) = command.receipt else {
            if command.requests.iter().any(is_billed) {
                self.fail(Rule::Invoice, format!("instance {id} changes a billing period without a receipt"));
            }
            return;
        };
        let receipts = &mut self.instances[id].receipts;
        for request in command.requests.iter().filter(|request| request.operation == Operation::Charge) {
            for (counter, cost) in (0..request.count).flat_map(|_| billed_parts(request)) {
                let sent_at = command.sent_at;
                receipts.charges.push(SentCharge {
                    receipt: number,
                    counter,
                    cost,
                    sent_at,
                    is_taken: false,
                    served: 0,
                    local_window: 0,
                    counted_in: None,
                    is_confirmed: false,
                });
            }
        }
        let unresolved =
            Unresolved { command: command.clone(), ran: None, counted: Vec::new(), was_evicted: false };
        receipts.unresolved.insert(number, unresolved);
    }

    /// A call has run, and `counted` these units.
    pub(super) fn receipt_ran(
        &mut self,
        id: InstanceId,
        number: u64,
        answers: &[Vec<Answer>],
        counted: Vec<(Counter, usize, i64)>,
    ) {
        let Some(call) = self.instances[id].receipts.unresolved.get_mut(&number) else {
            // Its receipt was lost after it was made void. The invoice is then wrong by data that Redis lost.
            if self.last_loss == 0 {
                self.fail(
                    Rule::Invoice,
                    format!("call {number} of instance {id} runs after it was resolved"),
                );
            }
            return self.uncount(id, number, &counted);
        };
        call.ran = Some(answers.to_vec());
        call.counted = counted;
        let is_charge = |answer: &&Answer| answer.operation == Operation::Charge && answer.quota.is_billing();
        let sent = call.command.requests.iter().zip(answers).filter(|(request, _)| !request.must_deny);
        let windows = sent.flat_map(|(_, answers)| answers).filter(is_charge);
        let windows =
            Vec::from_iter(windows.map(|answer| answer.row.admitted.then(|| super::window(answer.ran_at))));
        self.move_charges(id, number, windows.into_iter());
    }

    /// The instance has had a call's own reply, or its rows from the receipt.
    pub(super) fn receipt_delivered(&mut self, id: InstanceId, number: u64) {
        let instance = &mut self.instances[id];
        instance.receipts.unresolved.remove(&number);
        for charge in instance.receipts.charges.iter_mut().filter(|charge| charge.receipt == number) {
            charge.is_taken = true;
            charge.is_confirmed = true;
            if let Some(window) = charge.counted_in {
                let unconfirmed =
                    &mut instance.counters.entry(charge.counter).or_default().ledger.unconfirmed;
                unconfirmed[charge.local_window] -= charge.served;
                unconfirmed[window] += charge.served;
            }
        }
    }

    /// Returns the call and its answers, if the instance now learns of those.
    pub(super) fn resolved(
        &mut self,
        id: InstanceId,
        number: u64,
        has_rows: bool,
    ) -> Option<(Command, Vec<Vec<Answer>>)> {
        let receipts = &mut self.instances[id].receipts;
        let Unresolved { command, ran, counted, was_evicted } = receipts.unresolved.remove(&number)?;
        if has_rows {
            self.reach(Path::ResolvedAsRun);
            self.receipt_delivered(id, number);
            return Some((command, ran.expect("a receipt has rows only if its call ran")));
        }
        for (counter, units) in units_in(&command) {
            *receipts.void_units.entry(counter).or_default() += units;
        }
        for (counter, _, units) in counted.iter().filter(|_| was_evicted) {
            *receipts.evicted_units.entry(*counter).or_default() += units.unsigned_abs();
        }
        self.reach(Path::ResolvedAsVoid);
        // A call that has changed nothing, such as a refund of a key that Redis has lost, leaves no receipt.
        let has_changed = ran.iter().flatten().flatten().any(|answer| answer.has_changed);
        if !counted.is_empty() && has_changed && self.last_loss < command.sent_at {
            self.fail(Rule::Invoice, format!("call {number} of instance {id} ran, and left no receipt"));
        }
        self.uncount(id, number, &counted);
        None
    }

    pub(super) fn receipt_evicted(&mut self, name: &[u8]) {
        for instance in self.instances.iter_mut().filter(|instance| instance.loss_watch.watches_evictions()) {
            for call in instance.receipts.unresolved.values_mut() {
                call.was_evicted |= call.ran.is_some() && call.command.words.iter().any(|word| word == name);
            }
        }
    }

    /// Finds the charge that a call has sent and had no answer to, if there is one.
    pub(super) fn take_unanswered(&mut self, call: &Call, asked: &Asked) -> Option<usize> {
        let charges = &mut self.instances[call.instance].receipts.charges;
        let index = charges.iter().position(|charge| {
            let is_same = (charge.counter, charge.cost) == (asked.ask.charge.counter, asked.ask.charge.cost);
            is_same && !charge.is_taken && charge.sent_at >= call.started_at
        })?;
        charges[index].is_taken = true;
        Some(index)
    }

    /// The caller of such a charge is served so many more `units`, or fewer.
    pub(super) fn serve_unanswered(&mut self, id: InstanceId, index: usize, window: usize, units: i64) {
        let instance = &mut self.instances[id];
        let charge = &mut instance.receipts.charges[index];
        charge.served += units;
        charge.local_window = window;
        let ledger = &mut instance.counters.entry(charge.counter).or_default().ledger;
        ledger.unsent[charge.counted_in.unwrap_or(window)] += units;
        ledger.unconfirmed[charge.counted_in.filter(|_| charge.is_confirmed).unwrap_or(window)] += units;
    }

    /// Takes in the lines that an instance has logged after a reply. Lines with other causes are those of killed processes.
    pub fn logged_meanwhile(&mut self, id: InstanceId, lines: &[LoggedUsage]) {
        for line in lines
            .iter()
            .filter(|line| line.is_unknown_result && self.setup.limits[&line.counter.name].quota.is_billing())
            .collect::<Vec<_>>()
        {
            self.record(id, "logs in doubt", &(line.counter, line.units));
            self.alarms.may_give_up = true;
            if self.last_loss == 0 || !self.take_void_units(id, line) {
                self.fail(
                    Rule::Invoice,
                    format!("instance {id} logs a call as in doubt that is not: {line:?}"),
                );
            }
            // A refund is sent again. A charge is taken as made, and counts in the instance until Redis next answers.
            if line.units > 0 {
                let window = super::window(line.time);
                let knowledge = self.instances[id].of(line.counter);
                knowledge.ledger.unsent[window] -= line.units;
                knowledge.ledger.unconfirmed[window] -= line.units;
                knowledge.local.maybe_in_doubt += line.units;
                // If it did not run, its refund finds nothing to take back.
                self.damaged.insert(line.counter);
            }
        }
    }

    /// An instance exits. Exactly its unresolved calls must be in the log as in doubt, so the ledger leaves them to the log.
    pub(super) fn check_doubts(&mut self, id: InstanceId, lines: &[LoggedUsage]) {
        let mut unresolved = BTreeMap::<Counter, u64>::new();
        for (number, call) in std::mem::take(&mut self.instances[id].receipts.unresolved) {
            units_in(&call.command)
                .for_each(|(counter, units)| *unresolved.entry(counter).or_default() += units);
            self.uncount(id, number, &call.counted);
        }
        for line in lines.iter().filter(|line| line.is_in_doubt) {
            let left = unresolved.entry(line.counter).or_default();
            match left.checked_sub(line.units.unsigned_abs()) {
                _ if !self.setup.limits[&line.counter.name].quota.is_billing() => {}
                Some(rest) => *left = rest,
                None if self.take_void_units(id, line) => {}
                None => self.fail(
                    Rule::Invoice,
                    format!("instance {id} logs a call as in doubt that is not: {line:?}"),
                ),
            }
        }
        let evicted = &self.instances[id].receipts.evicted_units;
        if let Some(unlogged) = unresolved.iter().chain(evicted).find(|(_, units)| **units > 0) {
            self.fail(
                Rule::Invoice,
                format!("instance {id} has not logged these units as in doubt: {unlogged:?}"),
            );
        }
    }

    /// The application records units under a new id. Returns the id, and the time at which the units were used.
    pub fn recorded_once(&mut self, id: InstanceId, counter: Counter, units: u64) -> (usize, u64) {
        let made_at = self.clock(id).min(self.now());
        self.recorded(id, counter, units as i64, Some(made_at));
        self.once.push(OnceRecord { instance: id, is_counted: false, is_confirmed: false });
        (self.once.len() - 1, made_at)
    }

    /// Whose ledger a request's units go to, if any. Those of an id go there once, whoever sends them.
    pub(super) fn counts_for(&mut self, id: InstanceId, request: &Request) -> Option<InstanceId> {
        let Some(record) = self.once_record(request.once.as_ref()) else { return Some(id) };
        let owner = (!std::mem::replace(&mut record.is_counted, true)).then_some(record.instance);
        if owner.is_none() {
            self.reach(Path::RepeatedId);
        }
        owner
    }

    /// Whether the instance now learns for the first time that Redis has a request's units.
    pub(super) fn confirms(&mut self, id: InstanceId, request: &Request) -> bool {
        let record = self.once_record(request.once.as_ref());
        record
            .is_none_or(|record| record.instance == id && !std::mem::replace(&mut record.is_confirmed, true))
    }

    /// Whether a line in the log is that of a record which Redis has had by its id, so that recovering it adds nothing.
    pub(super) fn is_counted_already(&mut self, line: &LoggedUsage) -> bool {
        let record = line.id.parse().ok().and_then(|index: usize| self.once.get_mut(index));
        record.is_some_and(|record| std::mem::replace(&mut record.is_counted, true))
    }

    fn once_record(&mut self, key: Option<&Bytes>) -> Option<&mut OnceRecord> {
        let index: usize = String::from_utf8_lossy(key?).rsplit_once('+')?.1.parse().ok()?;
        self.once.get_mut(index)
    }

    fn take_void_units(&mut self, id: InstanceId, line: &LoggedUsage) -> bool {
        self.reach(Path::LoggedInDoubt);
        let receipts = &mut self.instances[id].receipts;
        let units = line.units.unsigned_abs();
        receipts.evicted_units.entry(line.counter).and_modify(|left| *left = left.saturating_sub(units));
        let left = receipts.void_units.entry(line.counter).or_default();
        left.checked_sub(units).map(|rest| *left = rest).is_some()
    }

    /// Treats a call as one that did not run, because its instance cannot learn that it did.
    fn uncount(&mut self, id: InstanceId, number: u64, counted: &[(Counter, usize, i64)]) {
        for &(counter, window, units) in counted {
            self.instances[id].of(counter).ledger.unsent[window] += units;
            self.damaged.insert(counter);
        }
        self.move_charges(id, number, std::iter::repeat(None));
    }

    /// Says for each of a call's charges in which window Redis has it, if in any. What was served for it goes along.
    fn move_charges(&mut self, id: InstanceId, number: u64, windows: impl Iterator<Item = Option<usize>>) {
        let instance = &mut self.instances[id];
        for (charge, window) in
            instance.receipts.charges.iter_mut().filter(|charge| charge.receipt == number).zip(windows)
        {
            let unsent = &mut instance.counters.entry(charge.counter).or_default().ledger.unsent;
            unsent[charge.counted_in.unwrap_or(charge.local_window)] -= charge.served;
            unsent[window.unwrap_or(charge.local_window)] += charge.served;
            charge.counted_in = window;
        }
    }
}

/// The counter and the cost of each part of a request that changes a billing period's usage.
fn billed_parts(request: &Request) -> impl Iterator<Item = (Counter, u64)> {
    let changes_usage = matches!(request.operation, Operation::Charge | Operation::Force | Operation::Refund)
        && !request.must_deny;
    let parts = request.parts.iter().filter(move |part| changes_usage && part.quota.is_billing());
    parts.filter_map(|part| Some((part.counter()?, part.cost)))
}

fn units_in(command: &Command) -> impl Iterator<Item = (Counter, u64)> {
    let requests = command.requests.iter().filter(|request| request.once.is_none());
    requests.flat_map(|request| {
        billed_parts(request).map(|(counter, cost)| (counter, cost * request.count as u64))
    })
}
