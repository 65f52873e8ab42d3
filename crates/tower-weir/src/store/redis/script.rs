//! The script's calling convention, as `prelude.lua` states it.

use std::sync::LazyLock;

use redis::{Cmd, Value};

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

pub(super) fn clock_record(clock: &Clock, manual_time: Option<u64>) -> Vec<u8> {
    let now = manual_time.or_else(|| clock.supplied_ms());
    // A manual clock says nothing about how long a test really takes.
    let least_expiry = if manual_time.is_some() { 3_600_000.0 } else { 0.0 };
    [now.map_or(-1.0, |now| now as f64), least_expiry].map(f64::to_le_bytes).concat()
}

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

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let Bounds { quota, block_ms, most_used } = self.bounds;
        out.extend([number(quota.algorithm()), self.position as u8]);
        write_numbers(
            out,
            [quota.limit(), quota.period_ms(), quota.burst(), block_ms, most_used.unwrap_or(0)],
        );
    }
}

/// One charge of a request. `key` and `quota` are indices in its batch, from 0.
pub(super) struct ChargeRecord {
    pub(super) key: usize,
    pub(super) quota: usize,
    pub(super) cost: u64,
}

impl ChargeRecord {
    /// `is_last` ends the request, and `requests` says how many equal ones it stands for.
    pub(super) fn write(&self, out: &mut Vec<u8>, operation: Operation, is_last: bool, requests: usize) {
        let (code, mark) = match operation {
            Operation::Charge => (0, 0),
            Operation::Peek | Operation::Reset => (1, 0),
            Operation::Force => (2, 0),
            Operation::Refund { mark } => (3, mark),
        };
        out.extend([code, is_last.into()]);
        for number in [self.key + 1, self.quota + 1, requests] {
            out.extend((number as u16).to_le_bytes());
        }
        write_numbers(out, [self.cost, mark]);
    }
}

fn write_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    for number in numbers {
        out.extend((number as f64).to_le_bytes());
    }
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
        let (rows, problem) = match reply.as_sequence()? {
            [Value::BulkString(rows)] => (rows, &[][..]),
            [Value::BulkString(rows), Value::BulkString(problem)] => (rows, &problem[..]),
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
