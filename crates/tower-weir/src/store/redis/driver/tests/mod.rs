//! The driver's policy on a made-up clock, with a made-up Redis.

mod bench;
mod policy;
mod simulation;
mod slots;
