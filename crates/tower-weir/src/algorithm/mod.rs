//! The algorithms as pure arithmetic, with the time as an argument.
//!
//! Each is a `meter` that mirrors one in `weir-lua`, and the tests hold the two to equal results. Lua splits the `log`
//! by how it is stored, and its `shortcut.lua` repeats the usual admission or settlement of some meters, which a new one
//! can leave alone. A `counter` adds what they all share. A new algorithm needs a meter here and in Lua, a case in
//! [`Algorithm`](crate::Algorithm) and in the counter, and a number in `store/redis/driver/script.rs` and `driver.lua`.

mod billing;
mod bucket;
mod counter;
mod fair;
mod fixed_window;
mod log;
mod meter;
mod reading;
mod sliding_counter;
mod slots;
mod usage_history;

pub(crate) use self::{
    billing::{Balance, History, Moment},
    counter::Counter,
    fair::{Holding, Portion},
    reading::Reading,
    usage_history::{Records, UsageBucket},
};
