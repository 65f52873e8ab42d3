//! The script's calling convention, as `prelude.lua` states it.

use std::sync::LazyLock;

use redis::{Cmd, Value};
use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    model::{Algorithm, Bounds, Charge, Clock, Quota, Statement},
    store::Operation,
};

const ROW_SIZE: usize = 40;
const STATEMENT_SIZE: usize = 56;

static SHA: LazyLock<String> = LazyLock::new(|| redis::Script::new(weir_lua::SCRIPT).get_hash().to_owned());

/// The algorithm's number in the script.
fn number(quota: Quota) -> u8 {
    match quota.algorithm() {
        Algorithm::SlidingWindow => 0,
        Algorithm::SlidingLog => 1,
        Algorithm::SlidingCounter => 2,
        Algorithm::FixedWindow if quota.follows_a_bill() => 6,
        Algorithm::FixedWindow => 3,
        Algorithm::TokenBucket => 4,
        Algorithm::LeakyBucket => 5,
        Algorithm::Concurrent => 7,
    }
}

/// Starts a script call, with room for so many `keys` and `bytes` of arguments.
pub(crate) fn command(body: bool, keys: usize, bytes: usize) -> Cmd {
    let mut command = Cmd::with_capacity(keys + 6, bytes + 128);
    let (name, script) = if body { ("EVAL", weir_lua::SCRIPT) } else { ("EVALSHA", SHA.as_str()) };
    command.arg(name).arg(script).arg(keys);
    command
}

/// The script's one argument, while it is written: the header, the quotas, the statements, and then the charges.
pub(super) struct Argument {
    bytes: Vec<u8>,
    /// Where each quota starts. Lua counts from 1.
    quotas: SmallVec<[u32; 4]>,
    first_statement: u32,
}

impl Argument {
    /// All but the charges, for which it leaves room.
    pub(crate) fn new(
        clock: &Clock,
        manual_time: Option<u64>,
        quotas: &[QuotaRecord],
        statements: &[Statement],
        charges: usize,
    ) -> Self {
        let now = manual_time.or_else(|| clock.supplied_ms());
        // A manual clock says nothing about how long a test really takes.
        let least_expiry = if manual_time.is_some() { 3_600_000.0 } else { 0.0 };
        let bytes = Vec::with_capacity(128 + 26 * charges + STATEMENT_SIZE * statements.len());
        let mut argument = Self { bytes, quotas: SmallVec::new(), first_statement: 0 };
        argument.add_numbers([now.map_or(-1.0, |now| now as f64), least_expiry]);
        let first_charge_at = argument.bytes.len();
        argument.bytes.extend([0; 4]);

        for quota in quotas {
            argument.add_quota(quota, || now.unwrap_or_else(|| clock.wall_ms()));
        }
        argument.first_statement = argument.next_offset();
        for &Statement { share, sequence, released, least, most, horizon, claimant } in statements {
            argument
                .add_numbers([share, sequence, released, least, most, horizon].map(|number| number as f64));
            argument.add_numbers([claimant.map_or(-1.0, |id| id as f64)]);
        }
        let first_charge = argument.next_offset().to_le_bytes();
        argument.bytes[first_charge_at..][..4].copy_from_slice(&first_charge);
        argument
    }

    fn add_quota(&mut self, record: &QuotaRecord, now: impl FnOnce() -> u64) {
        let Bounds { quota, block_ms, slot_timeout_ms, most_used } = record.bounds;
        let period = if quota.is_concurrent() { slot_timeout_ms.into() } else { quota.period_ms() };
        self.quotas.push(self.next_offset());
        self.bytes.extend([number(quota), record.position as u8]);
        self.add_numbers(
            [quota.limit(), period, quota.burst(), block_ms, most_used.unwrap_or(0)]
                .map(|number| number as f64),
        );
        if let Some(edges) = quota.edges(now) {
            self.add_numbers(edges.0.map(|edge| edge as f64));
        }
    }

    /// Writes the `charges` of a request, which stands for so many equal `requests`.
    pub(super) fn add_request(&mut self, operation: Operation, charges: &[ChargeRecord], requests: usize) {
        let (code, mark) = match operation {
            Operation::Charge => (0, 0),
            Operation::Peek | Operation::Reset => (1, 0),
            Operation::Force => (2, 0),
            Operation::Refund { mark } => (3, mark),
            Operation::Late { window, is_refund: false } => (2, window.end),
            Operation::Late { window, is_refund: true } => (3, window.start),
            Operation::Restate => (4, 0),
            Operation::Block => (5, 0),
        };
        for (count, charge) in (1..).zip(charges) {
            let statement =
                charge.statement.map(|index| self.first_statement as usize + STATEMENT_SIZE * index);
            self.bytes.extend([code, (count == charges.len()).into()]);
            self.bytes.extend((charge.key as u16 + 1).to_le_bytes());
            self.bytes.extend(self.quotas[charge.quota].to_le_bytes());
            self.bytes.extend((requests as u16).to_le_bytes());
            self.add_numbers([charge.cost as f64, statement.map_or(mark as f64, |offset| offset as f64)]);
        }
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
}

impl QuotaRecord {
    pub(crate) fn new(charge: &Charge, position: usize) -> Self {
        Self { bounds: charge.limit.bounds(), position }
    }
}

/// One charge of a request. `key`, `quota` and `statement` are indices in its batch, from 0.
pub(super) struct ChargeRecord {
    pub(crate) key: usize,
    pub(super) quota: usize,
    pub(super) statement: Option<usize>,
    pub(super) cost: u64,
}

/// How one limit fared for consecutive equal requests.
pub(super) enum Row {
    /// The reading is that of the last of so many requests.
    Admitted(usize, Reading),
    /// Holds for all the requests that are left.
    Rest(Reading),
    BadKey,
}

pub(super) struct Rows<'a> {
    rows: std::slice::Iter<'a, [u8; ROW_SIZE]>,
    /// What the script said about the last bad key.
    pub(crate) problem: &'a [u8],
}

impl<'a> Rows<'a> {
    pub(crate) fn new(reply: &'a Value) -> Option<Self> {
        let (rows, problem) = match (reply, reply.as_sequence()) {
            (Value::BulkString(rows), _) => (rows, &[][..]),
            (_, Some([Value::BulkString(rows), Value::BulkString(problem)])) => (rows, &problem[..]),
            _ => return None,
        };
        Some(Self { rows: rows.as_chunks().0.iter(), problem })
    }

    /// `burst` is that of the row's quota.
    pub(crate) fn next(&mut self, burst: u64) -> Option<Row> {
        let (fields, _) = self.rows.next()?.as_chunks();
        let [admitted, units, reset, third, fourth] = std::array::from_fn(|i| f64::from_le_bytes(fields[i]));
        // The script never gives a number near this bound. It keeps later sums from overflowing on a damaged reply.
        let whole = |number: f64| (number as u64).min(1 << 53);
        let reading = Reading { reset: whole(reset), ..Reading::default() };
        Some(match admitted {
            ..0.0 => Row::BadKey,
            1.0.. => Row::Admitted(
                admitted as usize,
                Reading { remaining: whole(units), delay: whole(third), mark: whole(fourth), ..reading },
            ),
            _ => {
                let retry = if third < 0.0 { Reading::NEVER } else { whole(third) };
                let (used, blocked) = (whole(units), whole(fourth));
                Row::Rest(Reading { retry, blocked, ..reading }.with_used(used, burst))
            }
        })
    }
}
