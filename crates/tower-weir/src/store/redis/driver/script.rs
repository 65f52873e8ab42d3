//! The script's calling convention and its result, as `prelude.lua` states them.

use std::sync::LazyLock;

use redis::{Cmd, Value};
use smallvec::SmallVec;

use crate::{
    algorithm::{Balance, Moment, Portion, Reading, Records, UsageBucket},
    model::{Algorithm, Bounds, Charge, Clock, CounterId, Kind, Made, Quota, Statement, charge::Tenant},
    store::{Answer, Detail, Operation, Part, Restoration, SlotStatements},
};

static SHA: LazyLock<String> = LazyLock::new(|| redis::Script::new(weir_lua::SCRIPT).get_hash().to_owned());

/// The operations of the parts that only name another key for the part after them.
const ONCE: u8 = 11;
const WITH_BLOCK_RECORD: u8 = 12;

/// The algorithm's number, as `prelude.lua` names it.
fn number(quota: Quota, is_fair: bool) -> u8 {
    match (quota.kind(), is_fair) {
        (Kind::Rate(Algorithm::SlidingWindow), _) => 0,
        (Kind::Rate(Algorithm::SlidingLog), _) => 1,
        (Kind::Rate(Algorithm::SlidingCounter), _) => 2,
        (Kind::Rate(Algorithm::FixedWindow), _) => 3,
        (Kind::Rate(Algorithm::TokenBucket), false) => 4,
        (Kind::Rate(Algorithm::LeakyBucket), _) => 5,
        (Kind::BillingPeriod { .. }, _) => 6,
        (Kind::Slots | Kind::Rate(Algorithm::Concurrent), false) => 7,
        (Kind::Rate(Algorithm::TokenBucket), true) => 8,
        (Kind::Slots | Kind::Rate(Algorithm::Concurrent), true) => 9,
    }
}

/// Starts a script call, with room for so many `keys` and `bytes` of arguments.
pub(crate) fn command(body: bool, keys: usize, bytes: usize) -> Cmd {
    let mut command = Cmd::with_capacity(keys + 6, bytes + 128);
    let (name, script) = if body { ("EVAL", weir_lua::SCRIPT) } else { ("EVALSHA", SHA.as_str()) };
    command.arg(name).arg(script).arg(keys);
    command
}

/// The script's one argument, while it is written: the header, the quotas, the details, and then the charges.
pub(super) struct Argument {
    bytes: Vec<u8>,
    /// Where each quota starts. Lua counts from 1.
    quotas: SmallVec<[u32; 4]>,
    first_detail: u32,
}

/// What the script needs to know of a batch as a whole.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) manual_time: Option<u64>,
    pub(super) counters: usize,
    pub(super) charges: usize,
    /// It is 0 for none.
    pub(super) receipt_number: u64,
    pub(super) is_uniform: bool,
}

impl Argument {
    /// All but the charges, for which it leaves room.
    pub(crate) fn new(clock: &Clock, header: Header, quotas: &[QuotaRecord], details: &Details) -> Self {
        let Header { manual_time, counters, charges, receipt_number, is_uniform } = header;
        let now = manual_time.or_else(|| clock.supplied_ms());
        // A manual clock says nothing about how long a test really takes.
        let min_expiry = if manual_time.is_some() { 3_600_000.0 } else { 0.0 };
        let bytes = Vec::with_capacity(128 + 26 * charges + 8 * details.0.len());
        let mut argument = Self { bytes, quotas: SmallVec::new(), first_detail: 0 };
        argument.add_numbers([now.map_or(-1.0, |now| now as f64), min_expiry]);
        let first_charge_at = argument.bytes.len();
        argument.bytes.extend([0; 4]);
        argument.bytes.extend((counters as u16).to_le_bytes());
        argument.add_numbers([receipt_number as f64]);
        argument.bytes.push(is_uniform.into());

        for quota in quotas {
            argument.add_quota(quota, || now.unwrap_or_else(|| clock.wall_ms()));
        }
        argument.first_detail = argument.next_offset();
        argument.bytes.extend(details.0.iter().flat_map(|number| number.to_le_bytes()));
        let first_charge = argument.next_offset().to_le_bytes();
        argument.bytes[first_charge_at..][..4].copy_from_slice(&first_charge);
        argument
    }

    fn add_quota(&mut self, record: &QuotaRecord, now: impl FnOnce() -> u64) {
        let Bounds { quota, block_ms, slot_timeout_ms, debt_cap } = record.bounds;
        let period = if quota.is_concurrent() { slot_timeout_ms.into() } else { quota.period_ms() };
        self.quotas.push(self.next_offset());
        self.bytes.extend([number(quota, record.is_fair), record.position as u8]);
        self.add_numbers(
            [quota.limit(), period, quota.ceiling(), block_ms, debt_cap.unwrap_or(0)]
                .map(|number| number as f64),
        );
        if let Some(edges) = quota.edges(now) {
            self.add_numbers(edges.0.map(|edge| edge as f64));
            let old_tag = quota.old_tag().map_or(0, |(_, number)| number.into());
            self.add_numbers([quota.credits(), quota.credits_spent(), old_tag].map(|number| number as f64));
        }
    }

    /// Writes the `charges` of a request, which stands for so many equal `requests`.
    pub(super) fn add_request(&mut self, operation: Operation, charges: &[ChargeRecord], requests: usize) {
        let code = match operation {
            Operation::Charge => 0,
            Operation::Peek | Operation::Reset => 1,
            Operation::Force => 2,
            Operation::Refund { .. } => 3,
            Operation::Restate => 4,
            Operation::Block => 5,
            Operation::Unblock => 6,
            Operation::Restart => 7,
            Operation::Report(_) => 8,
            Operation::Deny => 9,
            Operation::Restore => 10,
        };
        for (count, charge) in (1..).zip(charges) {
            if let Some(once_key) = charge.once_key {
                self.add_part([ONCE, 0], once_key, charge, requests);
            }
            if let Some(place) = charge.block_record {
                let flag = ChargeRecord { cost: operation.is_settlement().into(), ..*charge };
                self.add_part([WITH_BLOCK_RECORD, 0], place, &flag, requests);
            }
            self.add_part([code, (count == charges.len()).into()], charge.key, charge, requests);
        }
    }

    fn add_part(&mut self, code_and_is_last: [u8; 2], key: usize, charge: &ChargeRecord, requests: usize) {
        let tag = match charge.tag {
            Tag::Number(number) => number,
            Tag::Details(index) => u64::from(self.first_detail) + 8 * index as u64,
        };
        self.bytes.extend(code_and_is_last);
        self.bytes.extend((key as u16 + 1).to_le_bytes());
        self.bytes.extend(self.quotas[charge.quota].to_le_bytes());
        self.bytes.extend((requests as u16).to_le_bytes());
        self.add_numbers([charge.cost as f64, tag as f64]);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn next_offset(&self) -> u32 {
        self.bytes.len() as u32 + 1
    }

    fn add_numbers<const N: usize>(&mut self, numbers: [f64; N]) {
        self.bytes.extend_from_slice(numbers.map(f64::to_le_bytes).as_flattened());
    }
}

/// A quota, for the charges that have one `position` in their requests.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct QuotaRecord {
    pub(super) bounds: Bounds,
    position: usize,
    pub(super) is_fair: bool,
}

impl QuotaRecord {
    pub(crate) fn new(charge: &Charge, position: usize, is_fair: bool) -> Self {
        Self { bounds: charge.limit.bounds(), position, is_fair }
    }
}

/// One charge of a request. `key` and `quota` are indices in its batch, from 0.
pub(super) struct ChargeRecord {
    pub(crate) key: usize,
    pub(super) once_key: Option<usize>,
    /// Its place among the extra keys.
    pub(super) block_record: Option<usize>,
    pub(super) quota: usize,
    pub(super) tag: Tag,
    /// For a fair charge, its tenant's counter and weight.
    pub(super) tenant: Option<(CounterId, u32)>,
    pub(super) cost: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Tag {
    Number(u64),
    /// The index of the first of its numbers among the [`Details`].
    Details(usize),
}

impl Tag {
    /// For a charge that has no details.
    pub(super) fn plain(operation: Operation, charge: &Charge) -> Self {
        Self::Number(match (operation, &charge.made) {
            (Operation::Refund { tag }, _) => tag,
            (Operation::Force, Some(made)) => charge.quota().window(made.first).end,
            _ => 0,
        })
    }
}

/// The records that say more of a charge than its part has room for.
#[derive(Default)]
pub(super) struct Details(Vec<f64>);

impl Details {
    pub(super) fn of_slots(&mut self, statement: &Statement) -> Tag {
        let Statement { holding, sequence, released, min_held, max_held, horizon, claimant } = *statement;
        let tag =
            self.add([holding, sequence, released, min_held, max_held, horizon].map(|number| number as f64));
        self.add([claimant.map_or(-1.0, |id| id as f64)]);
        tag
    }

    /// `key` is the index of the tenant's counter in the batch, from 0.
    pub(super) fn of_tenant(
        &mut self,
        tenant: &Tenant,
        key: usize,
        statements: Option<&SlotStatements>,
    ) -> Tag {
        let statements =
            statements.and_then(|statements| Some((&statements.own, statements.tenant.as_ref()?)));
        let tag = self.add([key as f64 + 1.0, tenant.weight.into(), u8::from(statements.is_some()).into()]);
        if let Some((pool, tenant)) = statements {
            self.of_slots(pool);
            self.of_slots(tenant);
        }
        tag
    }

    /// The `places` are those of its key of format 1 and of its history of credits, among the batch's extra keys. They count
    /// from 1, and are 0 for none.
    pub(super) fn of_billing_period(&mut self, operation: Operation, part: &Part, places: [usize; 2]) -> Tag {
        let charge = &part.charge;
        let numbers = match (operation, operation.made(charge)) {
            (Operation::Report(window), _) => [0, 0, window.start, window.end].map(|number| number as f64),
            (_, Some(Made { first, last })) => {
                let window = charge.quota().window(first);
                [first, last, window.start, window.end].map(|number| number as f64)
            }
            (_, None) => [-1.0, -1.0, 0.0, 0.0],
        };
        let tag = self.add(places.map(|place| place as f64));
        self.add(numbers);
        if let Detail::Restoration(Restoration { credits_spent, whole_ms_ago, is_from_before, is_eviction }) =
            part.detail
        {
            self.add([credits_spent as f64]);
            self.add([whole_ms_ago, is_from_before.into(), is_eviction.into()].map(f64::from));
        }
        tag
    }

    fn add<const N: usize>(&mut self, numbers: [f64; N]) -> Tag {
        self.0.extend(numbers);
        Tag::Details(self.0.len() - N)
    }
}

pub(super) struct Rows<'a> {
    numbers: &'a [[u8; 8]],
    /// What the script said about the last bad key.
    pub(super) problem: &'a [u8],
}

/// One charge of some equal requests.
#[derive(Clone, Copy)]
pub(super) struct Asked<'a> {
    pub(super) operation: Operation,
    pub(super) bounds: &'a Bounds,
    pub(super) cost: u64,
    /// Set for a fair charge.
    pub(super) weight: Option<u32>,
}

/// Why the script did not run one request.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    BadKey,
    /// Its id was used before with other units.
    OtherUnits,
}

impl<'a> Rows<'a> {
    pub(super) fn new(reply: &'a Value) -> Option<Self> {
        let (rows, problem) = match (reply, reply.as_sequence()) {
            (Value::BulkString(rows), _) => (rows, &[][..]),
            (_, Some([Value::BulkString(rows), Value::BulkString(problem)])) => (rows, &problem[..]),
            _ => return None,
        };
        Some(Self { numbers: rows.as_chunks().0, problem })
    }

    /// Puts the charge's reading first in each of the requests' `answers`. Gives `None` if the rows are not the script's.
    pub(super) fn read(
        &mut self,
        asked: Asked<'_>,
        mut answers: &mut [Answer],
    ) -> Option<Result<(), Refusal>> {
        while !answers.is_empty() {
            let [admitted, row @ ..] = self.take::<5>()?;
            if admitted < 0.0 {
                return Some(Err(if admitted == -2.0 { Refusal::OtherUnits } else { Refusal::BadKey }));
            }
            // A row that admits none holds for all the requests that are left.
            let is_admitted = admitted >= 1.0;
            let covered = answers.len();
            let (covered, rest) =
                answers.split_at_mut_checked(if is_admitted { admitted as usize } else { covered })?;
            covered.iter_mut().for_each(|answer| answer.admitted = is_admitted);
            if asked.bounds.quota.is_billing_period() {
                asked.billing_period(row, self.take()?, covered);
                if let Operation::Report(_) = asked.operation {
                    let records = self.records(whole(row[2]))?;
                    covered.iter_mut().for_each(|answer| answer.records = Some(Box::new(records.clone())));
                }
            } else if is_admitted {
                asked.admitted(row, covered);
            } else {
                asked.rest(row, covered);
            }
            if let Some(weight) = asked.weight {
                asked.share(self.take()?, weight, covered);
            }
            answers = rest;
        }
        Some(Ok(()))
    }

    /// Reads a report's row. `at` is Redis's time.
    fn records(&mut self, at: u64) -> Option<Records> {
        let [units_size, credits_size, restored, undated_credits, undated_until] = self.take()?.map(whole);
        let padded;
        (padded, self.numbers) =
            self.numbers.split_at_checked((units_size + credits_size).div_ceil(8) as usize)?;
        let (units, credits) = padded.as_flattened().split_at_checked(units_size as usize)?;
        let [units, credits] = [units, credits.get(..credits_size as usize)?]
            .map(|bytes| bytes.as_chunks().0.iter().map(|bytes| usage_bucket(bytes, at)).collect());
        Some(Records { at, units, credits, restored, undated_credits, undated_until })
    }

    fn take<const N: usize>(&mut self) -> Option<[f64; N]> {
        let (taken, rest) = self.numbers.split_first_chunk::<N>()?;
        self.numbers = rest;
        Some(taken.map(f64::from_le_bytes))
    }
}

/// Reads a usage bucket as `history.lua` stores it.
fn usage_bucket(bytes: &[u8; 15], at: u64) -> UsageBucket {
    const LONG: u64 = 3_000_000_000;
    const RESET: u64 = 1 << 47;
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
    let [first, length, units] = [&bytes[..5], &bytes[5..9], &bytes[9..]].map(number);
    let first = at.saturating_sub(at.wrapping_sub(first) % (1 << 40));
    let length = length.checked_sub(LONG).map_or(length, |seconds| seconds * 1000 + 999);
    UsageBucket { first, last: first + length, units: units % RESET, is_reset: units >= RESET }
}

/// The script never gives a number near this bound. It keeps later sums from overflowing on a damaged reply.
fn whole(number: f64) -> u64 {
    (number as u64).min(1 << 53)
}

impl Asked<'_> {
    /// The row is as the last of its requests saw the counter, and each before it saw more left.
    fn admitted(self, row: [f64; 4], answers: &mut [Answer]) {
        let [remaining, reset, delay, refund_tag] = row.map(whole);
        let mut reading = Reading { remaining, reset, delay, refund_tag, ..Reading::default() };
        for answer in answers.iter_mut().rev() {
            answer.readings.insert(0, reading);
            reading.remaining += self.cost;
        }
    }

    fn rest(self, row: [f64; 4], answers: &mut [Answer]) {
        let [used, reset, retry, blocked] = row.map(whole);
        let burst = self.bounds.quota.burst();
        let retry = if row[2] < 0.0 { Reading::NEVER } else { retry };
        let reading = Reading { reset, retry, blocked, ..Reading::default() }.with_used(used, burst);
        answers.iter_mut().for_each(|answer| answer.readings.insert(0, reading));
    }

    /// Turns the pool's readings into the tenant's. The row is as the last of its requests left the tenant.
    fn share(self, [used, fades_in, is_over_share]: [f64; 3], weight: u32, answers: &mut [Answer]) {
        let mut portion = Portion { used, fades_in, weight };
        for answer in answers.iter_mut().rev() {
            let takes = answer.admitted || self.operation == Operation::Force;
            if let Some(reading) = answer.readings.first_mut() {
                *reading = portion.reading(*reading, &self.bounds.quota, is_over_share > 0.0);
            }
            portion.used -= if takes { self.cost as f64 } else { 0.0 };
        }
    }

    /// The row has the balance before all its requests and after them, and the steps between follow from the quota.
    fn billing_period(self, row: [f64; 4], more: [f64; 3], answers: &mut [Answer]) {
        let [used, window_left, at, blocked] = row.map(whole);
        let [credits_spent, used_before, credits_spent_before] = more.map(whole);
        let last = Balance { used, credits_spent };
        let moment = Moment { at, window_left, blocked };
        let count = answers.len();
        let mut previous = Balance { used: used_before, credits_spent: credits_spent_before };
        for (number, answer) in (1..).zip(answers) {
            let takes = answer.admitted || self.operation == Operation::Force;
            let after =
                if takes && number < count { previous.after(&self.bounds.quota, self.cost) } else { last };
            let reading = match takes {
                true => after.reading(previous, self.bounds, moment, None),
                false => after.reading(after, self.bounds, moment, Some(self.cost)),
            };
            answer.readings.insert(0, reading);
            previous = after;
        }
    }
}
