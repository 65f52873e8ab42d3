//! The script's calling convention, as `prelude.lua` states it.

use std::sync::LazyLock;

use redis::{Cmd, Value};
use smallvec::SmallVec;

use crate::{
    algorithm::Reading,
    charge::Charge,
    clock::Clock,
    quota::{Algorithm, Bounds},
    store::Operation,
};

const ROW_SIZE: usize = 40;

static SHA: LazyLock<String> = LazyLock::new(|| redis::Script::new(weir_lua::SCRIPT).get_hash().to_owned());

/// The algorithm's number in the script.
fn number(algorithm: Algorithm) -> u8 {
    match algorithm {
        Algorithm::SlidingWindow => 0,
        Algorithm::SlidingLog => 1,
        Algorithm::SlidingCounter => 2,
        Algorithm::FixedWindow => 3,
        Algorithm::TokenBucket => 4,
        Algorithm::LeakyBucket => 5,
    }
}

/// Starts a script call, with room for so many `keys` and `bytes` of arguments.
pub(super) fn command(body: bool, keys: usize, bytes: usize) -> Cmd {
    let mut command = Cmd::with_capacity(keys + 6, bytes + 128);
    let (name, script) = if body { ("EVAL", weir_lua::SCRIPT) } else { ("EVALSHA", SHA.as_str()) };
    command.arg(name).arg(script).arg(keys);
    command
}

/// The script's one argument, while it is written: the header, then the quotas, then the charges.
pub(super) struct Argument(Vec<u8>);

impl Argument {
    pub(super) fn new(clock: &Clock, manual_time: Option<u64>, charges: usize) -> Self {
        let now = manual_time.or_else(|| clock.supplied_ms());
        // A manual clock says nothing about how long a test really takes.
        let least_expiry: f64 = if manual_time.is_some() { 3_600_000.0 } else { 0.0 };
        let mut bytes = Vec::with_capacity(128 + 26 * charges);
        bytes.extend(now.map_or(-1.0, |now| now as f64).to_le_bytes());
        bytes.extend(least_expiry.to_le_bytes());
        // The offset of the first charge goes here.
        bytes.extend([0; 4]);
        Self(bytes)
    }

    /// Writes all the quotas, and gives the offset of each.
    pub(super) fn add_quotas(&mut self, quotas: &[QuotaRecord]) -> SmallVec<[Offset; 4]> {
        let add = |QuotaRecord { bounds, position }: &QuotaRecord| {
            let (offset, Bounds { quota, block_ms, most_used }) = (self.next_offset(), *bounds);
            self.0.extend([number(quota.algorithm()), *position as u8]);
            self.add_numbers([
                quota.limit(),
                quota.period_ms(),
                quota.burst(),
                block_ms,
                most_used.unwrap_or(0),
            ]);
            offset
        };
        let offsets = quotas.iter().map(add).collect();
        let first_charge = self.next_offset();
        self.0[16..20].copy_from_slice(&first_charge.0);
        offsets
    }

    /// Writes the `charges` of a request, which stands for so many equal `requests`.
    pub(super) fn add_request(
        &mut self,
        operation: Operation,
        charges: &[ChargeRecord],
        requests: usize,
        quotas: &[Offset],
    ) {
        let (code, mark) = match operation {
            Operation::Charge => (0, 0),
            Operation::Peek | Operation::Reset => (1, 0),
            Operation::Force => (2, 0),
            Operation::Refund { mark } => (3, mark),
        };
        for (count, charge) in (1..).zip(charges) {
            self.0.extend([code, (count == charges.len()).into()]);
            self.0.extend((charge.key as u16 + 1).to_le_bytes());
            self.0.extend(quotas[charge.quota].0);
            self.0.extend((requests as u16).to_le_bytes());
            self.add_numbers([charge.cost, mark]);
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn next_offset(&self) -> Offset {
        Offset((self.0.len() as u32 + 1).to_le_bytes())
    }

    fn add_numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        for number in numbers {
            self.0.extend((number as f64).to_le_bytes());
        }
    }
}

/// A place in the argument. Lua counts from 1.
pub(super) struct Offset([u8; 4]);

/// A quota, for the charges that have one `position` in their requests.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct QuotaRecord {
    bounds: Bounds,
    position: usize,
}

impl QuotaRecord {
    pub(super) fn new(charge: &Charge, position: usize) -> Self {
        Self { bounds: charge.limit.bounds(), position }
    }
}

/// One charge of a request. `key` and `quota` are indices in its batch, from 0.
pub(super) struct ChargeRecord {
    pub(super) key: usize,
    pub(super) quota: usize,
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
    pub(super) problem: &'a [u8],
}

impl<'a> Rows<'a> {
    pub(super) fn new(reply: &'a Value) -> Option<Self> {
        let (rows, problem) = match (reply, reply.as_sequence()) {
            (Value::BulkString(rows), _) => (rows, &[][..]),
            (_, Some([Value::BulkString(rows), Value::BulkString(problem)])) => (rows, &problem[..]),
            _ => return None,
        };
        Some(Self { rows: rows.as_chunks().0.iter(), problem })
    }

    pub(super) fn next(&mut self) -> Option<Row> {
        let (fields, _) = self.rows.next()?.as_chunks();
        let [admitted, remaining, reset, third, fourth] =
            std::array::from_fn(|i| f64::from_le_bytes(fields[i]));
        // The script never gives a number near this bound. It keeps later sums from overflowing on a damaged reply.
        let whole = |number: f64| (number as u64).min(1 << 53);
        let reading = Reading { remaining: whole(remaining), reset: whole(reset), ..Reading::default() };
        Some(match admitted {
            ..0.0 => Row::BadKey,
            1.0.. => Row::Admitted(
                admitted as usize,
                Reading { delay: whole(third), mark: whole(fourth), ..reading },
            ),
            _ => {
                let retry = if third < 0.0 { Reading::NEVER } else { whole(third) };
                Row::Rest(Reading { retry, blocked: whole(fourth), ..reading })
            }
        })
    }
}
