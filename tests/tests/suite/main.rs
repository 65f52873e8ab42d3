//! The library's tests, linked into one binary to keep builds short.

mod config;
mod limiter;
mod outages;
mod released;
mod web;
