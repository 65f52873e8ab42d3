//! The algorithms as pure arithmetic, with the time as an argument.
//!
//! Each is a `meter` that mirrors one in `weir-lua`, and the tests hold the two to equal results. Lua splits the `log`
//! by how it is stored, and its `shortcut.lua` repeats the usual admission of some meters, which a new one can leave
//! alone. A `counter` adds what they all share. A new algorithm needs a meter here and in Lua, a case in
//! [`Algorithm`](crate::Algorithm) and in the counter, and a number in `store/redis/script.rs` and `driver.lua`.

mod bucket;
mod counter;
mod fixed_window;
mod log;
mod meter;
mod sliding_counter;
mod slots;

pub(crate) use self::counter::{Counter, Reading};
