//! The script's calling convention, as `prelude.lua` states it.

use std::sync::LazyLock;

use redis::Cmd;
use smallvec::SmallVec;

use crate::{
    model::{Algorithm, Bounds, Charge, Clock, CounterId, Made, Quota, Statement, tenant::Tenant},
    store::Operation,
};

static SHA: LazyLock<String> = LazyLock::new(|| redis::Script::new(weir_lua::SCRIPT).get_hash().to_owned());

/// The algorithm's number in the script.
fn number(quota: Quota, is_fair: bool) -> u8 {
    match quota.algorithm() {
        Algorithm::TokenBucket if is_fair => 8,
        Algorithm::Concurrent if is_fair => 9,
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

/// The script's one argument, while it is written: the header, the quotas, the details, and then the charges.
pub(super) struct Argument {
    bytes: Vec<u8>,
    /// Where each quota starts. Lua counts from 1.
    quotas: SmallVec<[u32; 4]>,
    first_detail: u32,
}

impl Argument {
    /// All but the charges, for which it leaves room.
    pub(crate) fn new(
        clock: &Clock,
        manual_time: Option<u64>,
        quotas: &[QuotaRecord],
        details: &Details,
        counters: usize,
        charges: usize,
    ) -> Self {
        let now = manual_time.or_else(|| clock.supplied_ms());
        // A manual clock says nothing about how long a test really takes.
        let least_expiry = if manual_time.is_some() { 3_600_000.0 } else { 0.0 };
        let bytes = Vec::with_capacity(128 + 26 * charges + 8 * details.0.len());
        let mut argument = Self { bytes, quotas: SmallVec::new(), first_detail: 0 };
        argument.add_numbers([now.map_or(-1.0, |now| now as f64), least_expiry]);
        let first_charge_at = argument.bytes.len();
        argument.bytes.extend([0; 4]);
        argument.bytes.extend((counters as u16).to_le_bytes());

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
        let Bounds { quota, block_ms, slot_timeout_ms, most_used } = record.bounds;
        let period = if quota.is_concurrent() { slot_timeout_ms.into() } else { quota.period_ms() };
        self.quotas.push(self.next_offset());
        self.bytes.extend([number(quota, record.is_fair), record.position as u8]);
        self.add_numbers(
            [quota.limit(), period, quota.ceiling(), block_ms, most_used.unwrap_or(0)]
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
            Operation::Force | Operation::Late { is_refund: false, .. } => 2,
            Operation::Refund { .. } | Operation::Late { is_refund: true, .. } => 3,
            Operation::Restate => 4,
            Operation::Block => 5,
            Operation::Unblock => 6,
            Operation::Restart => 7,
            Operation::Spent(_) => 8,
            Operation::Deny => 9,
        };
        for (count, charge) in (1..).zip(charges) {
            let mark = match charge.mark {
                Mark::Number(number) => number,
                Mark::Details(index) => u64::from(self.first_detail) + 8 * index as u64,
            };
            self.bytes.extend([code, (count == charges.len()).into()]);
            self.bytes.extend((charge.key as u16 + 1).to_le_bytes());
            self.bytes.extend(self.quotas[charge.quota].to_le_bytes());
            self.bytes.extend((requests as u16).to_le_bytes());
            self.add_numbers([charge.cost as f64, mark as f64]);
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
    pub(super) quota: usize,
    pub(super) mark: Mark,
    /// For a fair charge, its tenant's counter and weight.
    pub(super) tenant: Option<(CounterId, u32)>,
    pub(super) cost: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Mark {
    Number(u64),
    /// The index of the first of its numbers among the [`Details`].
    Details(usize),
}

impl Mark {
    /// For a charge that has no details.
    pub(super) fn plain(operation: Operation, charge: &Charge) -> Self {
        Self::Number(match (operation, &charge.made) {
            (Operation::Refund { mark }, _) => mark,
            (Operation::Late { is_refund, .. }, Some(made)) => {
                let window = charge.quota().window(made.first);
                if is_refund { window.start } else { window.end }
            }
            _ => 0,
        })
    }
}

/// The records that say more of a charge than its part has room for.
#[derive(Default)]
pub(super) struct Details(Vec<f64>);

impl Details {
    pub(super) fn of_slots(&mut self, statement: &Statement) -> Mark {
        let Statement { share, sequence, released, least, most, horizon, claimant } = *statement;
        let mark = self.add([share, sequence, released, least, most, horizon].map(|number| number as f64));
        self.add([claimant.map_or(-1.0, |id| id as f64)]);
        mark
    }

    /// `key` is the index of the tenant's counter in the batch, from 0.
    pub(super) fn of_tenant(&mut self, charge: &Charge, tenant: &Tenant, key: usize) -> Mark {
        let statements = charge.statement.as_deref().zip(tenant.statement.as_ref());
        let mark = self.add([key as f64 + 1.0, tenant.weight.into(), u8::from(statements.is_some()).into()]);
        if let Some((pool, tenant)) = statements {
            self.of_slots(pool);
            self.of_slots(tenant);
        }
        mark
    }

    /// `old_key` counts the batch's keys of format 1 from 1, and is 0 for none.
    pub(super) fn of_bill(&mut self, operation: Operation, charge: &Charge, old_key: usize) -> Mark {
        let numbers = match (operation, operation.made(charge)) {
            (Operation::Spent(window), _) => [0, 0, window.start, window.end, 0].map(|number| number as f64),
            (_, Some(Made { first, last, credits })) => {
                let window = charge.quota().window(first);
                [first, last, window.start, window.end, credits].map(|number| number as f64)
            }
            (_, None) => [-1.0, -1.0, 0.0, 0.0, 0.0],
        };
        let mark = self.add([old_key as f64]);
        self.add(numbers);
        mark
    }

    fn add<const N: usize>(&mut self, numbers: [f64; N]) -> Mark {
        self.0.extend(numbers);
        Mark::Details(self.0.len() - N)
    }
}
