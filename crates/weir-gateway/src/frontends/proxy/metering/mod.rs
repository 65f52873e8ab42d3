//! Settles a request's reservations at what its response really cost.
//!
//! A `request` to a language model is first made to ask for its usage. The response's `body` then passes through unchanged,
//! while `documents` finds the JSON in it, with the help of `events` and `json`. The `costs` come from those documents, and the
//! `settlement` applies them when the response ends, however that happens. `tokens` and `prompt` know the providers' formats.

mod body;
mod costs;
mod documents;
mod events;
mod exchange;
mod json;
mod prompt;
mod request;
mod settlement;
mod tokens;
mod usage_event;

pub(super) use self::{body::Metered, exchange::Exchange, settlement::Meters};
