//! The Redis script behind `tower-weir`, which is the crate to depend on.
//!
//! The script's calling convention is private to the two crates, and they are released together.

/// The whole script. `prelude.lua` opens with its contract.
pub const SCRIPT: &str = concat!(
    include_str!("prelude.lua"),
    include_str!("shortcut.lua"),
    include_str!("helpers.lua"),
    include_str!("fixed_window.lua"),
    include_str!("history.lua"),
    include_str!("billing.lua"),
    include_str!("sliding_counter.lua"),
    include_str!("bucket.lua"),
    include_str!("log.lua"),
    include_str!("sliding_window.lua"),
    include_str!("sliding_log.lua"),
    include_str!("slots.lua"),
    include_str!("fair.lua"),
    include_str!("driver.lua"),
);
