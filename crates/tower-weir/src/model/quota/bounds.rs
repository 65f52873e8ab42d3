use super::rate::Quota;

/// Costs and debts saturate here, far above any limit and within what Lua counts exactly.
pub(crate) const MAX_UNITS: u64 = 100_000_000_000_000;

/// What a counter is held to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) quota: Quota,
    /// How long a denial blocks the key, or 0.
    pub(crate) block_ms: u64,
    /// How long an instance's slots stand without a renewal.
    pub(crate) slot_timeout_ms: u32,
    /// Usage above this is forgiven.
    pub(crate) most_used: Option<u64>,
}
