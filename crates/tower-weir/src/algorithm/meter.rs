use crate::model::Quota;

/// A mark identifies the charge that a refund is for. This one means whatever was charged last.
pub(super) const LATEST: u64 = 1 << 53;

/// One algorithm's state for one key. Times are milliseconds, and `at` never goes back.
pub(super) trait Meter {
    /// The units that count at `at`, rounded up.
    fn used(&self, at: u64, quota: &Quota) -> u64;

    /// How long until `used`, which is above `target`, is down to it.
    fn wait(&self, at: u64, quota: &Quota, target: u64) -> u64;

    /// Whether the state can be forgotten, under any quota with this `period`.
    fn is_idle(&self, at: u64, period: u64) -> bool;

    /// Counts `units`, whether or not they fit.
    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken;

    /// Returns `units` of the charge that was given `mark`, as far as they still count.
    fn refund(&mut self, at: u64, quota: Quota, units: u64, mark: u64);
}

#[derive(Default)]
pub(super) struct Taken {
    /// Tells a refund where the units went.
    pub(super) mark: u64,
    pub(super) delay: u64,
}

/// `a * b / c`, rounded down, for results that are known to fit.
pub(super) fn muldiv(a: u64, b: u64, c: u64) -> u64 {
    (u128::from(a) * u128::from(b) / u128::from(c)) as u64
}
