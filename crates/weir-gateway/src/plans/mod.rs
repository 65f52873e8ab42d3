//! The gateway's side of a seller's service: it asks who a caller is, and says when a customer reaches a threshold.
//!
//! The `lookup` asks at an `endpoint`, and reads the `answer`. The `cache` keeps answers, `guesses` bounds how often one address
//! can ask in vain, and `stored` copies each customer's plan to Redis for the commands, with the `periods` of their
//! invoices. `notify` sends the thresholds.

mod answer;
mod cache;
mod endpoint;
mod guesses;
mod lookup;
mod notify;
mod periods;
mod settings;
mod stored;

pub(crate) use self::{
    lookup::{Lookups, ids_of_credential, try_service},
    notify::Notifier,
    periods::Periods,
    settings::Settings,
    stored::StoredPlan,
};
