//! Each charge's progress through a decision, and the order in which the charges are made.
//!
//! Charges that cannot share one atomic step are made group by group, and given back if a later group
//! denies. That is briefly stricter than the limits, and never looser. Memory goes first, to shield Redis.
//! In Redis, the groups go in the order of how well they can be given back.

use foldhash::{HashMap, HashMapExt};
use smallvec::{SmallVec, smallvec};

use crate::{
    algorithm::Reading,
    limiter::{
        account::{Account, CatchUp},
        outcome::{DecidedBy, Usage},
        remote::Doubt,
        resolved::ResolvedCharge,
        slots::Slot,
    },
    model::{Algorithm, Charge, Limit, StoreError},
    observe::Outcome,
    store::Answer,
};

/// The indices of charges that one store decides together, atomically.
pub(super) type Group = SmallVec<[usize; 4]>;

/// Why a request's charges are decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Enforce,
    /// The result is only logged and measured, and no request waits for it.
    Shadow,
    /// A waiter asks whether it is its turn, so a refusal is not reported as a denial.
    Try,
    /// Like `Try`, for an outbound call.
    TryOutbound,
}

impl Purpose {
    pub(super) fn is_a_try(self) -> bool {
        matches!(self, Self::Try | Self::TryOutbound)
    }
}

pub(super) struct Pending {
    pub(super) charge: ResolvedCharge,
    pub(super) state: State,
    /// Why the charge went to its failure policy, if it did.
    pub(super) error: Option<StoreError>,
    /// Whether Redis may have charged it without answering.
    pub(super) doubt: Doubt,
    /// Set while the local policy has it wait for the memory store.
    pub(super) fallback: Option<Box<Fallback>>,
    /// The slots that it has asked for or holds.
    pub(super) slot: Option<Box<Slot>>,
}

/// What the local policy needs once the memory store has decided a charge.
pub(super) struct Fallback {
    /// The limit that the caller is told of.
    pub(super) shown: Limit,
    /// For how many milliseconds the quota in memory is cut to what Redis had left.
    pub(super) cut_for: Option<u64>,
    pub(super) catch_up: Option<CatchUp>,
}

pub(super) enum State {
    Waiting(Turn),
    /// Its store has answered, and has not charged it.
    Read(Reading, DecidedBy),
    Paid(Reading, Account),
    Unlimited,
    FailedOpen,
    FailedClosed,
}

/// What a charge is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Memory,
    /// A leaky bucket in memory cannot be refunded. So if the request also has a charge in Redis, the bucket is only
    /// tested at first, and is charged last.
    MemoryTest,
    MemoryLast,
    Redis,
    /// Redis refused to take it in one script with the request's other charges.
    RedisAlone,
}

impl Pending {
    pub(super) fn new(charge: ResolvedCharge, state: State) -> Self {
        Self { charge, state, error: None, doubt: Doubt::None, fallback: None, slot: None }
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        !matches!(self.doubt, Doubt::None)
    }

    pub(super) fn takes_slots(&self) -> bool {
        self.charge.quota().is_concurrent() && self.charge.cost > 0
    }

    pub(super) fn turn(&self) -> Option<Turn> {
        match self.state {
            State::Waiting(turn) => Some(turn),
            _ => None,
        }
    }

    /// Whether this charge alone is reason to deny the request.
    pub(super) fn denies(&self) -> bool {
        match &self.state {
            State::Read(reading, _) => !reading.fits(),
            State::FailedClosed => true,
            State::Waiting(_) | State::Paid(..) | State::Unlimited | State::FailedOpen => false,
        }
    }

    pub(super) fn outcome(&self) -> Outcome {
        let by_policy = self.error.is_some();
        match self.state {
            State::Paid(..) if by_policy => Outcome::AllowedLocally,
            State::Paid(..) => Outcome::Allowed,
            State::Read(..) if self.denies() && by_policy => Outcome::DeniedLocally,
            State::Read(..) if self.denies() => Outcome::Denied,
            State::Read(..) | State::Waiting(_) | State::Unlimited => Outcome::NotCharged,
            State::FailedOpen => Outcome::FailedOpen,
            State::FailedClosed => Outcome::FailedClosed,
        }
    }

    /// What its store said, or zeros.
    pub(super) fn reading(&self) -> Reading {
        match &self.state {
            State::Read(reading, _) | State::Paid(reading, _) => *reading,
            _ => Reading::default(),
        }
    }

    /// The key's usage, if a store has reported it.
    pub(super) fn into_usage(self) -> Option<Usage> {
        let (reading, decided_by) = match self.state {
            State::Read(reading, decided_by) => (reading, decided_by),
            State::Paid(reading, account) => (reading, DecidedBy::of(&account)),
            State::Waiting(_) | State::Unlimited | State::FailedOpen | State::FailedClosed => return None,
        };
        Some(Usage { charge: self.charge, reading, decided_by })
    }
}

pub(super) fn charges<'a>(
    pending: &'a [Pending],
    group: &'a [usize],
) -> impl Iterator<Item = &'a Charge> + Clone {
    group.iter().map(|&index| &*pending[index].charge)
}

/// Takes in a store's answer to the charges of `group`.
pub(super) fn record(pending: &mut [Pending], group: &[usize], answer: &Answer, account: &Account) {
    for (&index, &reading) in group.iter().zip(&answer.readings) {
        pending[index].state = match answer.admitted {
            true => State::Paid(reading, account.clone()),
            false => State::Read(reading, DecidedBy::of(account)),
        };
    }
}

/// More charges than this in one script would hold Redis up.
const MAX_GROUP: usize = 128;

pub(super) type Groups = SmallVec<[Group; 1]>;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// See whether these would fit in memory, without charging them.
    Test(Group),
    ChargeMemory(Group),
    /// Charge these groups side by side.
    ChargeRedis(Groups),
}

/// What to do next, or `None` if the request is decided.
pub(super) fn next_step(pending: &[Pending], sharded: bool) -> Option<Step> {
    if pending.iter().any(Pending::denies) {
        return None;
    }
    let waiting_for = |turns: &[Turn]| {
        let is_waiting = |index: &usize| pending[*index].turn().is_some_and(|turn| turns.contains(&turn));
        Some((0..pending.len()).filter(is_waiting).collect::<Group>()).filter(|group| !group.is_empty())
    };
    let mut groups = redis_groups(pending, sharded);
    if groups.is_empty() {
        return waiting_for(&[Turn::Memory, Turn::MemoryTest, Turn::MemoryLast]).map(Step::ChargeMemory);
    }
    if let Some(group) = waiting_for(&[Turn::MemoryTest]) {
        return Some(Step::Test(group));
    }
    if let Some(group) = waiting_for(&[Turn::Memory]) {
        return Some(Step::ChargeMemory(group));
    }
    if groups.len() > 1 {
        let refund = |group: &Group| Refund::of_group(pending, group);
        groups.sort_by_cached_key(refund);
        let whole = groups.iter().take_while(|group| refund(group) == Refund::Whole).count();
        groups.truncate(whole.max(1));
    }
    Some(Step::ChargeRedis(groups))
}

/// The charges that wait for Redis, in as few scripts as it allows.
pub(super) fn redis_groups(pending: &[Pending], sharded: bool) -> Groups {
    let mut groups = Groups::new();
    let mut open_groups = HashMap::new();
    for (index, one) in pending.iter().enumerate() {
        match one.turn() {
            Some(Turn::RedisAlone) => groups.push(smallvec![index]),
            Some(Turn::Redis) => {
                let open = open_groups.entry(sharded.then_some(&one.charge.key)).or_insert(groups.len());
                if groups.get(*open).is_none_or(|group| group.len() == MAX_GROUP) {
                    *open = groups.len();
                    groups.push(Group::new());
                }
                groups[*open].push(index);
            }
            _ => {}
        }
    }
    groups
}

/// How much of a charge comes back if it is given back, from the best case to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Refund {
    Whole,
    /// A token bucket returns only what has not drained. This is how many such charges drain in a year.
    Draining(u128),
    Nothing,
}

impl Refund {
    fn of(charge: &Charge) -> Self {
        const YEAR_MS: u128 = 365 * 86_400_000;
        let quota = charge.quota();
        match quota.algorithm() {
            Algorithm::LeakyBucket => Self::Nothing,
            Algorithm::TokenBucket => {
                let units = u128::from(quota.limit()) * YEAR_MS / u128::from(quota.period_ms());
                Self::Draining(units / u128::from(charge.cost.max(1)))
            }
            _ => Self::Whole,
        }
    }

    fn of_group(pending: &[Pending], group: &[usize]) -> Self {
        charges(pending, group).map(Self::of).max().unwrap_or(Self::Whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Key, Quota,
        algorithm::Reading,
        limiter::{account::Account, decide::step::State},
    };

    fn waiting(turn: Turn, key: u32, quota: Quota) -> Pending {
        let charge = Charge::new(&Limit::new("test", quota), &Key::id(key));
        Pending::new(ResolvedCharge::new(charge), State::Waiting(turn))
    }

    /// Every step, when each group is admitted.
    fn steps(mut pending: Vec<Pending>, sharded: bool) -> Vec<Step> {
        let mut steps = Vec::new();
        while let Some(step) = next_step(&pending, sharded) {
            let indices = match &step {
                Step::Test(group) | Step::ChargeMemory(group) => group.to_vec(),
                Step::ChargeRedis(groups) => groups.iter().flatten().copied().collect(),
            };
            for index in indices {
                pending[index].state = match step {
                    Step::Test(_) => State::Waiting(Turn::MemoryLast),
                    _ => State::Paid(Reading::default(), Account::Redis),
                };
            }
            steps.push(step);
        }
        steps
    }

    fn mixed() -> Vec<Pending> {
        let leaky = Quota::per_second(1).leaky_bucket(1).unwrap();
        vec![
            waiting(Turn::Redis, 0, leaky),
            waiting(Turn::Redis, 1, Quota::per_second(5).token_bucket(5).unwrap()),
            waiting(Turn::Redis, 2, Quota::per_hour(5).token_bucket(5).unwrap()),
            waiting(Turn::Redis, 3, Quota::per_second(5)),
            waiting(Turn::MemoryTest, 4, leaky),
            waiting(Turn::Redis, 5, Quota::per_second(5)),
            waiting(Turn::Memory, 6, Quota::per_second(5)),
            waiting(Turn::Redis, 3, Quota::per_day(5)),
        ]
    }

    fn redis(groups: &[&[usize]]) -> Step {
        Step::ChargeRedis(groups.iter().map(|&group| group.into()).collect())
    }

    #[test]
    fn across_shards_windows_go_first_then_buckets_from_the_slowest() {
        let expected = [
            Step::Test(smallvec![4]),
            Step::ChargeMemory(smallvec![6]),
            redis(&[&[3, 7], &[5]]),
            redis(&[&[2]]),
            redis(&[&[1]]),
            redis(&[&[0]]),
            Step::ChargeMemory(smallvec![4]),
        ];
        assert_eq!(steps(mixed(), true), expected);
    }

    #[test]
    fn one_server_takes_all_its_charges_in_one_script() {
        assert_eq!(
            steps(mixed(), false)[2..],
            [redis(&[&[0, 1, 2, 3, 5, 7]]), Step::ChargeMemory(smallvec![4])]
        );
    }

    #[test]
    fn a_denial_ends_the_decision() {
        let mut pending = mixed();
        pending[6].state = State::FailedClosed;
        assert_eq!(next_step(&pending, true), None);
    }
}
