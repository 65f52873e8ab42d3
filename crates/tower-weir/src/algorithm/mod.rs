//! The algorithms as pure arithmetic, with the time as an argument.
//!
//! Each is a `meter` that mirrors the file of the same name in `weir-lua`, and the tests hold the two to
//! equal results. A `counter` adds what they all share. A new algorithm needs a meter here and in Lua, a
//! case in [`Algorithm`](crate::Algorithm) and in the counter, and a number in the script.

mod bucket;
mod counter;
mod fixed_window;
mod log;
mod meter;
mod sliding_counter;
mod slots;

pub(crate) use self::counter::{Counter, Reading};
