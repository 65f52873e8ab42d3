//! The Redis scripts behind `tower-weir`, which is the crate to depend on.
//!
//! Their calling conventions are private to the two crates, and they are released together.

/// The script that decides requests. `prelude.lua` opens with its contract.
pub const SCRIPT: &str = concat!(
    include_str!("prelude.lua"),
    include_str!("uniform.lua"),
    include_str!("setup.lua"),
    include_str!("shortcut.lua"),
    include_str!("helpers.lua"),
    include_str!("fixed_window.lua"),
    include_str!("history.lua"),
    include_str!("restorations.lua"),
    include_str!("credits.lua"),
    include_str!("billing.lua"),
    include_str!("sliding_counter.lua"),
    include_str!("bucket.lua"),
    include_str!("log.lua"),
    include_str!("sliding_window.lua"),
    include_str!("sliding_log.lua"),
    include_str!("slots.lua"),
    include_str!("fair.lua"),
    include_str!("block_records.lua"),
    include_str!("driver.lua"),
);

/// Finds out whether a call ran, after its reply was lost.
pub const RESOLVE: &str = include_str!("side/resolve.lua");

/// Checks the marker by which instances notice a loss of data.
pub const MARKER: &str = include_str!("side/marker.lua");

/// Reads and extends the log of recent unblocks and resets.
pub const LIFTS: &str = include_str!("side/lifts.lua");

/// Sets a live override or a block by name.
pub const SET_OVERRIDE: &str = include_str!("side/set_override.lua");

/// Puts back the live overrides that Redis has lost.
pub const RESTORE_OVERRIDES: &str = include_str!("side/restore_overrides.lua");

/// Claims the announcement of a threshold, or marks it as done.
pub const THRESHOLD: &str = include_str!("side/threshold.lua");

/// Adds an instance's decisions to the activity that `weir top` and the console show.
pub const ACTIVITY: &str = include_str!("side/activity.lua");
