//! Reads the script's calls and replies off the network. `lua/prelude.lua` states their format.

use crate::{
    model::{Algorithm, Counter, LATEST, Name, Quota, Restoration, Statement, Tenant},
    setup::DAY,
};

const WITH_BLOCK_RECORD: u8 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Charge,
    Peek,
    Force,
    Refund,
    Restate,
    Block,
    Unblock,
    Restart,
    Report,
    Restore,
}

/// What a Redis key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoredKey {
    Counter(Counter),
    Tenant(Counter, u8),
    BlockRecord(Counter),
    /// The count of the instances that make outbound calls.
    Callers,
    Other,
}

/// So many equal requests, each of which is all or none.
#[derive(Clone, Debug, Hash)]
pub struct Request {
    pub operation: Operation,
    /// A charge that is to be denied even if it fits, because the instance knows of a block.
    pub must_deny: bool,
    pub count: usize,
    pub parts: Vec<Part>,
    /// The key of the id that makes it safe to repeat.
    pub once: Option<Vec<u8>>,
}

/// One limit of a request.
#[derive(Clone, Debug, Hash)]
pub struct Part {
    pub key: StoredKey,
    pub quota: Quota,
    pub cost: u64,
    /// Tells a refund under a rate where its units went.
    pub refund_tag: u64,
    /// For a long window, when the first and the last unit were used, unless that is now.
    pub dated: Option<[u64; 2]>,
    pub tenant: Option<Tenant>,
    /// For slots, the statement on the counter, and then the one on the tenant's.
    pub statements: Vec<Statement>,
    pub restoration: Option<Restoration>,
    /// Whether the call names the record of the key's block.
    pub has_block_record: bool,
    /// Whether it settles a reservation, and so may lift a block.
    pub is_settlement: bool,
}

/// What the script says of one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Row {
    pub admitted: bool,
    pub used: u64,
    pub credits_spent: u64,
    /// The wait until a rate has room for a request that was not admitted. It is `None` if that never fits.
    pub retry: Option<u64>,
    pub blocked: u64,
    pub delay: u64,
    /// For an admission, what a refund must give to find it.
    pub refund_tag: u64,
}

impl StoredKey {
    /// Reads a name such as `rl:v1:{id:0}:pool:tb4000|id:1`.
    pub fn parse(name: &[u8]) -> Self {
        let name = String::from_utf8_lossy(name);
        let counter = || {
            let (key, series) = name.strip_prefix("rl:v1:{id:")?.split_once("}:")?;
            if let Some(limit) = series.strip_prefix("block=") {
                return Some(Self::BlockRecord(Counter {
                    name: Name::parse(limit)?,
                    key: key.parse().ok()?,
                }));
            }
            let (limit, tag) = series.split_once(':')?;
            let counter = Counter { name: Name::parse(limit)?, key: key.parse().ok()? };
            Some(match tag.split_once("|id:") {
                Some((_, tenant)) => Self::Tenant(counter, tenant.parse().ok()?),
                None => Self::Counter(counter),
            })
        };
        counter().unwrap_or(if name.contains("weir-callers") { Self::Callers } else { Self::Other })
    }
}

impl Part {
    pub fn counter(&self) -> Option<Counter> {
        if let StoredKey::Counter(counter) = self.key { Some(counter) } else { None }
    }
}

impl Request {
    /// The units that one of the requests adds to a part's counter, if it is a settlement, a record or a refund.
    pub fn adjustment(&self, part: &Part) -> Option<i64> {
        match self.operation {
            Operation::Force => Some(part.cost as i64),
            Operation::Refund => Some(-(part.cost as i64)),
            _ => None,
        }
    }
}

/// Reads little-endian numbers from the front of some bytes.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Lua counts offsets from 1.
    fn at(bytes: &'a [u8], offset: u64) -> Self {
        Self(&bytes[offset as usize - 1..])
    }

    fn take<const N: usize>(&mut self) -> [u8; N] {
        let (taken, rest) = self.0.split_first_chunk().expect("the record is cut short");
        self.0 = rest;
        *taken
    }

    fn doubles<const N: usize>(&mut self) -> [f64; N] {
        [(); N].map(|()| f64::from_le_bytes(self.take()))
    }

    fn wholes<const N: usize>(&mut self) -> [u64; N] {
        self.doubles().map(|number| number as u64)
    }

    fn statement(&mut self) -> Statement {
        let [holder, sequence, released, min_held, max_held, horizon] = self.wholes();
        let [claimant] = self.doubles();
        let claimant = (claimant >= 0.0).then_some(claimant as u64);
        Statement { holder, sequence, released, min_held, max_held, horizon, claimant }
    }
}

/// The number of a call's receipt, if it has one.
pub fn receipt(argument: &[u8]) -> Option<u64> {
    let [number] = Reader(&argument[22..]).wholes();
    (number > 0).then_some(number)
}

pub fn requests(keys: &[Vec<u8>], argument: &[u8]) -> Vec<Request> {
    use Operation::*;
    let first_part = u32::from_le_bytes(Reader(&argument[16..]).take());
    let mut reader = Reader::at(argument, first_part.into());
    let mut requests = Vec::new();
    let mut parts = Vec::new();
    let mut once = None;
    let mut block_record = None;
    while !reader.0.is_empty() {
        let [code, is_last] = reader.take();
        if code == WITH_BLOCK_RECORD {
            reader.take::<8>();
            let [is_settlement, _] = reader.wholes();
            block_record = Some(is_settlement == 1);
            continue;
        }
        let name = &keys[usize::from(u16::from_le_bytes(reader.take())) - 1];
        let operations =
            [Charge, Peek, Force, Refund, Restate, Block, Unblock, Restart, Report, Charge, Restore];
        let Some(&operation) = operations.get(usize::from(code)) else {
            once = Some(name.clone());
            reader.take::<22>();
            continue;
        };
        let key = StoredKey::parse(name);
        let (quota, is_fair) = quota(Reader::at(argument, u32::from_le_bytes(reader.take()).into()));
        let count = u16::from_le_bytes(reader.take()).into();
        let [cost, tag] = reader.wholes();

        let mut part = Part {
            key,
            quota,
            cost,
            refund_tag: tag,
            dated: None,
            tenant: None,
            statements: Vec::new(),
            restoration: None,
            has_block_record: block_record.is_some(),
            is_settlement: block_record.take() == Some(true),
        };
        if is_fair {
            read_tenant(&mut part, Reader::at(argument, tag), keys);
        } else if quota.algorithm == Algorithm::Slots && tag > 0 {
            part.statements.push(Reader::at(argument, tag).statement());
        } else if quota.is_billing() {
            let [_, _, first, last, from] = Reader::at(argument, tag).doubles();
            if operation == Restore {
                let [_, _, _, _, _, _, credits, whole_ms_ago, is_from_before, is_eviction] =
                    Reader::at(argument, tag).wholes();
                part.restoration = Some(Restoration {
                    credits,
                    whole_ms_ago,
                    is_from_before: is_from_before == 1,
                    is_eviction: is_eviction == 1,
                });
            }
            let times = if operation == Report { [from, from] } else { [first, last] };
            part.dated = (first >= 0.0).then(|| times.map(|time| time as u64));
        } else if quota.is_long() && tag > 0 && tag != LATEST {
            // A late charge gives the end of its window, and a refund gives the start.
            part.dated = Some([if operation == Force { tag - 1 } else { tag }; 2]);
        }
        parts.push(part);
        if is_last == 1 {
            requests.push(Request {
                operation,
                must_deny: code == 9,
                count,
                parts: std::mem::take(&mut parts),
                once: once.take(),
            });
        }
    }
    requests
}

/// Also returns whether tenants share the quota.
fn quota(mut reader: Reader<'_>) -> (Quota, bool) {
    use Algorithm::*;
    let algorithms = [
        SlidingWindow,
        SlidingLog,
        SlidingCounter,
        FixedWindow,
        TokenBucket,
        LeakyBucket,
        Billing,
        Slots,
        TokenBucket,
        Slots,
    ];
    let [number, _position] = reader.take();
    let [limit, period, capacity, block, debt_cap] = reader.wholes();
    let mut quota = Quota::new(algorithms[usize::from(number)], limit, period);
    quota.block = block;
    quota.debt_cap = (debt_cap > 0).then_some(debt_cap);
    if quota.is_billing() {
        let [_, _, _, _, credits] = reader.wholes();
        quota = Quota { period: 0, credits, overage: capacity - limit, ..quota };
    } else {
        quota.burst = capacity;
    }
    (quota, number >= 8)
}

fn read_tenant(part: &mut Part, mut reader: Reader<'_>, keys: &[Vec<u8>]) {
    let [index, weight, has_statements] = reader.wholes();
    if let StoredKey::Tenant(_, id) = StoredKey::parse(&keys[index as usize - 1]) {
        part.tenant = Some(Tenant { id, weight: weight as u32 });
    }
    if has_statements == 1 {
        part.statements = vec![reader.statement(), reader.statement()];
    }
}

/// The rows of a reply, which are read in the order of their requests.
pub struct Rows<'a>(Reader<'a>);

impl<'a> Rows<'a> {
    pub fn new(reply: &'a [u8]) -> Self {
        Self(Reader(reply))
    }

    /// Reads one request's rows. For each part, it returns each row with the index of the last of the equal requests that
    /// the row stands for.
    pub fn read(&mut self, request: &Request) -> Vec<Vec<(usize, Row)>> {
        let mut parts = Vec::from_iter(request.parts.iter().rev().map(|part| self.of_part(request, part)));
        parts.reverse();
        parts
    }

    /// Reads a report's row, and returns the units of the day that begins at `start`. `now` is Redis's time.
    fn units_of_day(&mut self, start: u64, now: u64) -> u64 {
        let [units_size, credits_size, _, _, _] = self.0.wholes().map(|number| number as usize);
        let buckets;
        (buckets, self.0.0) = self.0.0.split_at((units_size + credits_size).next_multiple_of(8));
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
        let is_of_day =
            |bucket: &&[u8]| (start..start + DAY).contains(&(now - (now - number(&bucket[..5])) % (1 << 40)));
        buckets[..units_size]
            .chunks(15)
            .filter(is_of_day)
            .map(|bucket| number(&bucket[9..]) % (1 << 47))
            .sum()
    }

    fn of_part(&mut self, request: &Request, part: &Part) -> Vec<(usize, Row)> {
        let mut rows = Vec::new();
        let mut covered = 0;
        while covered < request.count {
            let [admitted, amount, _reset, fourth, fifth] = self.0.doubles();
            assert!(admitted >= 0.0, "the script could not read the key of {part:?}");
            let mut row =
                Row { admitted: admitted > 0.0, used: amount as u64, retry: Some(0), ..Row::default() };
            if part.quota.is_billing() {
                [row.credits_spent, _, _] = self.0.wholes();
                row.refund_tag = if row.admitted { fourth as u64 } else { 0 };
                row.blocked = fifth as u64;
                if let (Operation::Report, Some([start, _])) = (request.operation, part.dated) {
                    row.used = self.units_of_day(start, fourth as u64);
                }
            } else if row.admitted {
                row.used = part.quota.burst - amount as u64;
                row.delay = fourth as u64;
                row.refund_tag = fifth as u64;
            } else {
                if request.operation == Operation::Charge {
                    row.retry = (fourth >= 0.0).then_some(fourth as u64);
                }
                row.blocked = fifth as u64;
            }
            if part.tenant.is_some() {
                self.0.doubles::<3>();
            }
            covered = if row.admitted { covered + admitted as usize } else { request.count };
            rows.push((covered - 1, row));
        }
        rows
    }
}
