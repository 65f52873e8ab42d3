//! All the counters in Redis, and what each of the script's operations does to them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Algorithm, Balance, Counter, Name, Quota, Rate, Tenant,
    billing::Billing,
    slots::{Holding, Slots, tenant_fits},
};
use crate::wire::{Operation, Part, Request, Row, StoredKey};

/// A client that finds no free slot is told to come back after this long.
const SLOT_RETRY: u64 = 1000;

#[derive(Clone, Debug)]
pub struct Store {
    /// When every long window ends.
    boundary: u64,
    counters: BTreeMap<Counter, State>,
    /// The keys of the ids that have been seen.
    pub ids: BTreeSet<Vec<u8>>,
    /// Each marker's epoch and number, by its key.
    pub markers: BTreeMap<Vec<u8>, (u128, u64)>,
}

/// Only the fields for the counter's kind of quota are ever set.
#[derive(Clone, Debug, Default)]
struct State {
    /// The quota of the last operation.
    quota: Option<Quota>,
    /// When it last changed, or 0 if it does not exist.
    written: u64,
    blocked_until: u64,
    block_record: Option<BlockRecord>,
    rate: Rate,
    billing: Billing,
    slots: Slots,
    tenants_slots: BTreeMap<u8, Slots>,
}

/// Why a key is blocked.
#[derive(Clone, Copy, Debug)]
struct BlockRecord {
    blocked_until: u64,
    operator_until: u64,
    /// The cost of the request that started the block, or 0 if none did.
    denied_cost: u64,
}

/// What Redis should say to one part of one request.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Answer {
    pub operation: Operation,
    pub counter: Counter,
    pub tenant: Option<Tenant>,
    pub quota: Quota,
    pub cost: u64,
    pub ran_at: u64,
    /// Whether this part alone would have admitted the request.
    pub fits: bool,
    pub row: Row,
    /// How many units of a refund the billing period did not have.
    pub shortfall: u64,
    /// By how much the operation has changed the credits that are spent.
    pub credits_taken: i64,
    /// For a rate, how long it takes until more units are left.
    pub reset: u64,
    pub has_changed: bool,
}

impl Answer {
    pub fn balance(&self) -> Balance {
        Balance { used: self.row.used, credits_spent: self.row.credits_spent }
    }

    pub fn remaining(&self) -> u64 {
        match self.quota.algorithm {
            _ if self.row.blocked > 0 => 0,
            Algorithm::Billing => self.balance().remaining(&self.quota),
            _ => self.quota.burst.saturating_sub(self.row.used),
        }
    }
}

impl Store {
    pub fn new(boundary: u64) -> Self {
        Self { boundary, counters: BTreeMap::new(), ids: BTreeSet::new(), markers: BTreeMap::new() }
    }

    /// Runs one of an instance's equal requests, and answers each of its parts.
    pub fn run(&mut self, request: &Request, instance: usize, now: u64) -> Vec<Answer> {
        let mut steps = Vec::new();
        for part in &request.parts {
            let Some(counter) = part.counter() else { continue };
            let mut state = self.counters.get(&counter).cloned().unwrap_or_default();
            state.quota = Some(part.quota);
            let mut step = Step { part, counter, state, now, boundary: self.boundary };
            step.hear_statements(instance);
            steps.push(step);
        }
        let admitted =
            request.operation == Operation::Charge && !request.must_deny && steps.iter().all(Step::fits);

        let is_repeat = request.once.as_ref().is_some_and(|id| !self.ids.insert(id.clone()));
        let mut answers = Vec::new();
        for mut step in steps {
            let answer = step.apply(if is_repeat { Operation::Peek } else { request.operation }, admitted);
            if answer.has_changed {
                self.counters.insert(step.counter, State { written: now, ..step.state });
            }
            answers.push(Answer { operation: request.operation, ..answer });
        }
        answers
    }

    /// Takes in a statement on a tenant's slots that comes without its pool's.
    pub fn restate_tenant(&mut self, part: &Part, instance: usize, now: u64) {
        if let (StoredKey::Tenant(counter, tenant), [statement]) = (part.key, &part.statements[..]) {
            let slots = self.counters.entry(counter).or_default().tenants_slots.entry(tenant).or_default();
            slots.hear(statement, instance, now, part.quota.period);
        }
    }

    /// Forgets a key that was deleted, evicted or has expired.
    pub fn remove(&mut self, key: StoredKey) {
        match key {
            StoredKey::Counter(counter) => {
                let state = self.counters.entry(counter).or_default();
                state.written = 0;
                state.blocked_until = 0;
                state.rate.clear();
                state.billing = Billing::default();
                state.slots = Slots::default();
            }
            StoredKey::Tenant(counter, tenant) => {
                let state = self.counters.entry(counter).or_default();
                state.rate.clear_tenant(tenant);
                state.tenants_slots.remove(&tenant);
            }
            StoredKey::BlockRecord(counter) => self.counters.entry(counter).or_default().block_record = None,
            StoredKey::Callers | StoredKey::Other => {}
        }
    }

    /// Whether losing the key now would change any later answer or invoice.
    pub fn still_needs(&self, key: StoredKey, now: u64) -> bool {
        let (StoredKey::Counter(counter) | StoredKey::Tenant(counter, _)) = key else { return false };
        let Some(state @ State { quota: Some(quota), .. }) = self.counters.get(&counter) else {
            return false;
        };
        let is_in_use = match (quota.algorithm, key) {
            (Algorithm::Slots, _) => self.holdings(key).iter().any(|holding| holding.expires > now),
            (Algorithm::Billing, _) => self.invoice(counter) != Default::default(),
            (_, StoredKey::Tenant(_, tenant)) => state.rate.used_by(quota, now, tenant) > 0.0,
            _ => state.rate.used(quota, now) > 0,
        };
        is_in_use || state.blocked_until > now
    }

    pub fn blocked_until(&self, counter: Counter) -> u64 {
        self.counters.get(&counter).map_or(0, |state| state.blocked_until)
    }

    pub fn holdings(&self, key: StoredKey) -> &[Holding] {
        let slots = match key {
            StoredKey::Counter(counter) => self.counters.get(&counter).map(|state| &state.slots),
            StoredKey::Tenant(counter, tenant) => {
                self.counters.get(&counter).and_then(|state| state.tenants_slots.get(&tenant))
            }
            StoredKey::BlockRecord(_) | StoredKey::Callers | StoredKey::Other => None,
        };
        slots.map_or(&[], |slots| &slots.holdings)
    }

    /// A billing period's invoice for each window, and all the credits that it has spent.
    pub fn invoice(&self, counter: Counter) -> ([[u64; 3]; 2], u64) {
        let Some(State { billing, .. }) = self.counters.get(&counter) else { return Default::default() };
        ([billing.invoice(0), billing.invoice(1)], billing.credits_spent())
    }
}

/// One part of a request at work on a copy of its counter, which is stored only if the part changes it.
struct Step<'a> {
    part: &'a Part,
    counter: Counter,
    state: State,
    now: u64,
    boundary: u64,
}

impl Step<'_> {
    fn hear_statements(&mut self, instance: usize) {
        let timeout = self.part.quota.period;
        if let Some(statement) = self.part.statements.first() {
            self.state.slots.hear(statement, instance, self.now, timeout);
        }
        if let (Some(tenant), Some(statement)) = (self.part.tenant, self.part.statements.get(1)) {
            self.state
                .tenants_slots
                .entry(tenant.id)
                .or_default()
                .hear(statement, instance, self.now, timeout);
        }
    }

    fn fits(&self) -> bool {
        let Part { quota, cost, tenant, .. } = self.part;
        let is_within_share = match quota.algorithm {
            Algorithm::Slots => self.tenant_has_slots(),
            Algorithm::Billing => true,
            _ => self.state.rate.fits(quota, self.now, *cost, *tenant),
        };
        self.blocked() == 0 && self.has_room() && is_within_share
    }

    fn has_room(&self) -> bool {
        self.has_room_for(self.part.cost)
    }

    fn has_room_for(&self, cost: u64) -> bool {
        let quota = &self.part.quota;
        match quota.algorithm {
            Algorithm::Slots => cost <= self.free_slots(),
            Algorithm::Billing => cost <= self.balance().available(quota),
            _ => self.state.rate.has_room(quota, self.now, cost),
        }
    }

    fn apply(&mut self, operation: Operation, admitted: bool) -> Answer {
        let Part { quota, cost, tenant, .. } = *self.part;
        let fits = self.fits();
        let had_room = self.has_room();
        let mut row = Row { admitted, retry: Some(0), ..Row::default() };
        let mut shortfall = 0;
        let credits_before = self.state.billing.credits_spent();
        let mut has_changed = true;
        match operation {
            Operation::Charge if admitted => {
                row.delay = self.state.rate.delay(&quota, self.now);
                row.refund_tag = self.take();
            }
            Operation::Charge => has_changed = self.start_block() || self.claim_slots(),
            Operation::Force if !quota.is_billing() && self.window_of_units() < self.window(self.now) => {
                has_changed = false;
            }
            Operation::Force => _ = self.take(),
            Operation::Refund => {
                let record = self.block_record();
                let may_lift =
                    self.part.is_settlement && self.blocked() > 0 && !self.has_room_for(record.denied_cost);
                // A tenant's usage is in a key of its own, which outlasts a reset of the pool.
                let has_tenant = tenant.is_some_and(|tenant| self.state.rate.has_tenant(tenant.id));
                shortfall = self.refund();
                if may_lift && record.denied_cost > 0 && self.has_room_for(record.denied_cost) {
                    self.record_block(BlockRecord {
                        blocked_until: record.operator_until,
                        denied_cost: 0,
                        ..record
                    });
                }
                has_changed = self.state.written > 0 || has_tenant;
            }
            Operation::Restore => has_changed = self.restore(),
            Operation::Block => {
                let record = self.block_record();
                let operator_until = record.operator_until.max(self.now + cost);
                let blocked_until = record.blocked_until.max(operator_until);
                self.record_block(BlockRecord { blocked_until, operator_until, ..record });
            }
            Operation::Unblock if self.blocked() > 0 => self.block_until(0),
            Operation::Restart => {
                self.state.billing.reset();
                self.block_until(0);
                has_changed = self.state.written > 0;
            }
            Operation::Restate => {}
            Operation::Peek | Operation::Report | Operation::Unblock => has_changed = false,
        }
        self.describe(&mut row, operation, had_room);
        let counter = self.counter;
        let credits_taken = self.state.billing.credits_spent() as i64 - credits_before as i64;
        let ran_at = self.now;
        let is_rate = !matches!(quota.algorithm, Algorithm::Billing | Algorithm::Slots) && row.used > 0;
        let more = quota.burst.saturating_sub(row.used) + 1;
        let reset = if is_rate && counter.name == Name::Slow {
            self.state.rate.wait(&quota, self.now, more)
        } else {
            0
        };
        Answer {
            operation,
            counter,
            tenant,
            quota,
            cost,
            ran_at,
            fits,
            row,
            shortfall,
            credits_taken,
            reset,
            has_changed,
        }
    }

    fn restore(&mut self) -> bool {
        let restoration = self.part.restoration.expect("the details of a restoration");
        let times = [self.times_of_units()[0], self.state.written, self.now];
        self.state.billing.restore(self.window_of_units(), self.part.cost, restoration, times)
    }

    fn describe(&self, row: &mut Row, operation: Operation, had_room: bool) {
        let Part { quota, cost, .. } = self.part;
        let is_denied = operation == Operation::Charge && !row.admitted;
        row.blocked = self.blocked();
        let mut wait = 0;
        match quota.algorithm {
            Algorithm::Billing => {
                Balance { used: row.used, credits_spent: row.credits_spent } = self.balance();
                if let (Operation::Report, Some([start, _])) = (operation, self.part.dated) {
                    row.used = self.state.billing.invoice(self.window(start))[0];
                }
                return;
            }
            Algorithm::Slots if self.part.statements.is_empty() => {
                row.used = self
                    .state
                    .slots
                    .holdings
                    .iter()
                    .filter(|one| one.expires > self.now)
                    .map(|one| one.held)
                    .sum();
            }
            Algorithm::Slots => {
                row.used = self.state.slots.held();
                if is_denied && !had_room && row.blocked == 0 && quota.could_fit(*cost) {
                    // Slots that are reserved for waiters show as used.
                    row.used = row.used.max(quota.limit - cost + 1);
                }
                wait = if row.used + cost > quota.limit { SLOT_RETRY } else { 0 };
            }
            _ => {
                row.used = self.state.rate.used(quota, self.now);
                if is_denied && quota.could_fit(*cost) {
                    wait = self.state.rate.wait(quota, self.now, *cost);
                }
            }
        }
        if is_denied {
            row.retry = quota.could_fit(*cost).then_some(wait.max(row.blocked));
        }
    }

    /// Returns the refund tag of the units.
    fn take(&mut self) -> u64 {
        let Part { quota, cost, tenant, statements, .. } = self.part;
        match quota.algorithm {
            Algorithm::Billing => {
                self.state.billing.take(quota, self.window_of_units(), *cost, self.times_of_units());
                self.now
            }
            Algorithm::Slots => {
                self.state.slots.grant(&statements[0], *cost);
                if let Some(tenant) = tenant {
                    self.state.tenants_slots.entry(tenant.id).or_default().grant(&statements[1], *cost);
                }
                0
            }
            _ => self.state.rate.take(quota, self.now, *cost, *tenant),
        }
    }

    fn refund(&mut self) -> u64 {
        let Part { quota, cost, refund_tag, tenant, .. } = self.part;
        if quota.is_billing() {
            return self.state.billing.refund(quota, self.window_of_units(), *cost, self.times_of_units()[1]);
        }
        self.state.rate.refund(quota, self.now, *cost, *refund_tag, *tenant);
        0
    }

    /// A block starts when the limit itself denies a request that could have fitted.
    fn start_block(&mut self) -> bool {
        let Part { quota, cost, .. } = self.part;
        let capacity =
            quota.burst + quota.overage + quota.credits.saturating_sub(self.balance().credits_spent);
        let starts = quota.block > 0 && self.blocked() == 0 && *cost <= capacity && !self.has_room();
        if starts {
            let blocked_until = self.now + quota.block;
            self.record_block(BlockRecord { blocked_until, operator_until: 0, denied_cost: *cost });
        }
        starts
    }

    /// A block without a record of its own counts as an operator's.
    fn block_record(&self) -> BlockRecord {
        let blocked_until = self.state.blocked_until;
        let is_current =
            |record: &BlockRecord| self.part.has_block_record && record.blocked_until == blocked_until;
        let unknown = BlockRecord { blocked_until, operator_until: blocked_until, denied_cost: 0 };
        self.state.block_record.filter(is_current).unwrap_or(unknown)
    }

    fn record_block(&mut self, record: BlockRecord) {
        self.block_until(record.blocked_until);
        if self.part.has_block_record {
            self.state.block_record = Some(record);
        }
    }

    fn block_until(&mut self, time: u64) {
        self.state.rate.rewrite(&self.part.quota, self.now);
        self.state.blocked_until = time;
    }

    /// Updates the lines for slots after a refusal, and returns whether any has changed.
    fn claim_slots(&mut self) -> bool {
        let Part { quota, cost, tenant, statements, .. } = self.part;
        if statements.is_empty() || self.blocked() > 0 || !quota.could_fit(*cost) {
            return false;
        }
        let mut stays_out_of_line = self.has_room();
        let mut has_changed = false;
        if let Some(tenant) = tenant {
            let has_share = self.tenant_has_slots();
            let its_slots = self.state.tenants_slots.entry(tenant.id).or_default();
            has_changed = its_slots.claim(&statements[1], self.now, *cost, has_share);
            // A tenant that holds slots already waits only among its own requests.
            stays_out_of_line |= its_slots.held() > 0;
        }
        self.state.slots.claim(&statements[0], self.now, *cost, stays_out_of_line) || has_changed
    }

    fn free_slots(&self) -> u64 {
        let reserved =
            self.part.statements.first().map_or(0, |statement| self.state.slots.reserved(statement));
        self.part.quota.limit.saturating_sub(self.state.slots.held() + reserved)
    }

    fn tenant_has_slots(&self) -> bool {
        let (Some(tenant), Some(statement)) = (self.part.tenant, self.part.statements.get(1)) else {
            return true;
        };
        let slots = &self.state.tenants_slots[&tenant.id];
        tenant_fits(
            tenant,
            slots.held() + slots.reserved(statement),
            self.free_slots(),
            self.part.cost,
            self.part.quota.limit,
        )
    }

    fn balance(&self) -> Balance {
        self.state.billing.balance(self.window(self.now))
    }

    fn blocked(&self) -> u64 {
        self.state.blocked_until.saturating_sub(self.now)
    }

    /// Units that an instance with a fast clock has dated in the future count as of now.
    fn times_of_units(&self) -> [u64; 2] {
        self.part.dated.unwrap_or([self.now; 2]).map(|time| time.min(self.now))
    }

    fn window_of_units(&self) -> usize {
        self.window(self.times_of_units()[0])
    }

    fn window(&self, time: u64) -> usize {
        usize::from(time >= self.boundary)
    }
}
