//! Acts as the instances of earlier releases did, by calling their scripts.

use crate::Redis;

/// The scripts of 633d534 and of 3e7120a.
const SCRIPT_V1: &str = include_str!("../released/script-v1.lua");
const SCRIPT_V2: &str = include_str!("../released/script-v2.lua");

#[derive(Clone, Copy)]
pub enum Released {
    Charge = 0,
    Peek = 1,
    Force = 2,
    Refund = 3,
    Restate = 4,
    Block = 5,
}

#[derive(Clone, Copy)]
pub enum Terms {
    /// The edges of three windows of a billing period, in milliseconds.
    BillingPeriod([u64; 4]),
    /// The share's id, the sequence number, all that it has released, and the least and the most that it holds.
    Slots([u64; 5]),
}

impl Released {
    /// Gives the units used afterwards: as `Ok` for an admission, and as `Err` for anything else.
    pub fn run(
        self,
        redis: &Redis,
        key: &str,
        limit: u64,
        terms: Terms,
        cost: u64,
        now: u64,
    ) -> Result<u64, u64> {
        const QUOTA_AT: u32 = 21;
        const TERMS_AT: u64 = 63;
        const LATEST: u64 = 1 << 53;
        let (algorithm, period, terms, mark) = match terms {
            Terms::BillingPeriod(edges) => {
                (6, edges[2] - edges[1], numbers(&edges), if let Self::Refund = self { LATEST } else { 0 })
            }
            Terms::Slots(statement) => (7, 15_000, numbers(&statement), TERMS_AT),
        };
        let argument = [
            &numbers(&[now, 3_600_000])[..],
            &(TERMS_AT as u32 + terms.len() as u32).to_le_bytes(),
            &[algorithm, 0],
            &numbers(&[limit, period, limit, 0, 0]),
            &terms,
            &[self as u8, 1, 1, 0],
            &QUOTA_AT.to_le_bytes(),
            &[1, 0],
            &numbers(&[cost, mark]),
        ];
        let [admitted, units, ..] = call(redis, SCRIPT_V1, key, &argument.concat())[..] else {
            panic!("no row")
        };
        if admitted > 0 { Ok(limit - units) } else { Err(units) }
    }

    /// Runs on a billing period of format 2, with this limit and these credits. Returns whether it was admitted, and the units
    /// used and the credits spent afterwards.
    pub fn run_v2(
        self,
        redis: &Redis,
        key: &str,
        [limit, credits]: [u64; 2],
        edges: [u64; 4],
        cost: u64,
        now: u64,
    ) -> (bool, u64, u64) {
        const QUOTA_AT: u32 = 23;
        const MADE_AT: u64 = 121;
        const PART_AT: u32 = 169;
        let argument = [
            &numbers(&[now, 3_600_000])[..],
            &PART_AT.to_le_bytes(),
            &[1, 0, 6, 0],
            &numbers(&[limit, edges[2] - edges[1], limit, 0, 0]),
            &numbers(&edges),
            &numbers(&[credits, 0, 0]),
            &numbers(&[0, now, now, edges[1], edges[2], 0]),
            &[self as u8, 1, 1, 0],
            &QUOTA_AT.to_le_bytes(),
            &[1, 0],
            &numbers(&[cost, MADE_AT]),
        ];
        let row = call(redis, SCRIPT_V2, key, &argument.concat());
        (row[0] > 0, row[1], row[5])
    }
}

fn numbers(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|n| (*n as f64).to_le_bytes()).collect()
}

fn call(redis: &Redis, script: &str, key: &str, argument: &[u8]) -> Vec<u64> {
    let mut connection = redis.connection().unwrap();
    let row: Vec<u8> =
        redis::cmd("EVAL").arg(script).arg(1).arg(key).arg(argument).query(&mut connection).unwrap();
    row.as_chunks().0.iter().map(|field| f64::from_le_bytes(*field) as u64).collect()
}
