//! The gateway's side of a seller's service: it asks who a caller is, and says when a customer reaches a threshold.
//!
//! The `lookup` asks at an `endpoint`, and reads the `answer`. The `cache` keeps answers, `guesses` bounds how often one address
//! can ask in vain, and `stored` copies each customer's plan to Redis for the commands. `notify` sends the thresholds.

mod answer;
mod cache;
mod endpoint;
mod guesses;
mod lookup;
mod notify;
mod settings;
mod stored;

pub(crate) use self::{
    lookup::{Lookups, try_service},
    notify::Notifier,
    settings::Settings,
    stored::stored_rate,
};
