//! The calls, faults and rare paths that a long run must reach. Without this list, a schedule could stop reaching one, and the
//! run would still pass.

use std::collections::BTreeMap;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Path {
    // Calls.
    Check,
    Reserve,
    ThroughLayer,
    SeveralLimits,
    Extend,
    SettleAbove,
    SettleBelow,
    RefundByStatus,
    Record,
    Refund,
    RepeatedId,
    MadeInEarlierWindow,
    Peek,
    Report,
    Wait,
    Cancel,
    Block,
    BlockByName,
    Unblock,
    Reset,
    Override,
    ClearOverride,
    PlanChange,
    NewRules,
    FailedLookup,
    UnknownPlan,
    Shadow,

    // Faults.
    LostRequest,
    LostReply,
    LateReply,
    LateRequest,
    AcceptThenClose,
    RefusedConnection,
    FullRedis,
    Loading,
    TryAgain,
    NoScript,
    Eviction,
    RestartWithAllData,
    RestartWithSomeData,
    RestartWithNoData,
    Stop,
    Kill,

    // Decisions.
    Admitted,
    Denied,
    BlockDenies,
    RefundLiftsBlock,
    SlidingWindowDenies,
    SlidingLogDenies,
    SlidingCounterDenies,
    FixedWindowDenies,
    TokenBucketDenies,
    LeakyBucketDenies,
    BillingPeriodDenies,
    SlotsDeny,
    FairShareDenies,
    RememberedDenial,
    SpendsCredits,
    RefundsCredits,
    SpendsOverage,
    SpendsLease,
    UnderOverride,
    AfterOverride,
    TimedOnPermanent,
    Uncapped,
    ThresholdAnnounced,
    HookFails,
    RefusalsPublished,
    FailsOpen,
    FailsClosed,
    TooLargeForLocalQuota,
    AdmitsLocally,
    RefusesLocally,
    PacesOutboundCalls,
    BlockHoldsInOutage,
    BlockStartsInOutage,
    RateStartsFromLastKnown,

    // Time and recovery.
    CatchUp,
    CatchUpInEarlierWindow,
    RateCatchUp,
    ResolvedAsRun,
    ResolvedAsVoid,
    VoidCallArrives,
    LoggedInDoubt,
    CountRestored,
    OverrideRestored,
    BlockRestored,
    LiftRead,
    Wakes,
    LossReported,
    UsageLogged,
    KeyExpires,
    DeadInstancesSlotsExpire,
    SlotsOutlastOutage,
    ClocksDisagreeOnWindow,
}

/// How often each path was reached.
#[derive(Clone, Debug, Default)]
pub struct Coverage(BTreeMap<Path, u64>);

impl Coverage {
    pub fn reach(&mut self, path: Path) {
        *self.0.entry(path).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        for (path, count) in &other.0 {
            *self.0.entry(*path).or_default() += count;
        }
    }

    pub fn count(&self, path: Path) -> u64 {
        self.0.get(&path).copied().unwrap_or(0)
    }

    /// Every path, with how often it was reached.
    pub fn counts(&self) -> impl Iterator<Item = (Path, u64)> {
        Path::value_variants().iter().map(|path| (*path, self.count(*path)))
    }
}
