//! The algorithms as pure arithmetic, with the time as an argument.
//!
//! Each meter mirrors the file of the same name in `weir-lua`, and the tests hold the two to equal results.

mod bucket;
mod counter;
mod fixed_window;
mod log;
mod sliding_counter;

pub(crate) use self::counter::{Counter, Reading};
use crate::quota::Quota;

/// One algorithm's state for one key. Times are milliseconds, and `at` never goes back.
trait Meter {
    /// The units that count at `at`, rounded up.
    fn used(&self, at: u64, period: u64) -> u64;

    /// How long until `used`, which is above `target`, is down to it.
    fn wait(&self, at: u64, period: u64, target: u64) -> u64;

    /// Counts `units`, whether or not they fit.
    fn take(&mut self, at: u64, quota: Quota, units: u64) -> Taken;

    /// Returns `units` of the charge that was given `mark`, as far as they still count.
    fn refund(&mut self, at: u64, quota: Quota, units: u64, mark: u64);
}

#[derive(Default)]
struct Taken {
    /// Tells a refund where the units went.
    mark: u64,
    delay: u64,
}

/// `a * b / c`, rounded down, for results that are known to fit.
fn muldiv(a: u64, b: u64, c: u64) -> u64 {
    (u128::from(a) * u128::from(b) / u128::from(c)) as u64
}
