//! Writes what 633d534 stored, by calling its script as that release did.

use crate::Redis;

const SCRIPT: &str = include_str!("../released/script-v1.lua");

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
        let numbers =
            |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|n| (*n as f64).to_le_bytes()));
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
        let mut call = redis::cmd("EVAL");
        let row: Vec<u8> = call
            .arg(SCRIPT)
            .arg(1)
            .arg(key)
            .arg(argument.concat())
            .query(&mut redis.connection().unwrap())
            .unwrap();
        let [admitted, units] = [0, 1].map(|field| f64::from_le_bytes(row.as_chunks().0[field]) as u64);
        if admitted > 0 { Ok(limit - units) } else { Err(units) }
    }
}
