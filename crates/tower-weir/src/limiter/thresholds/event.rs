use std::{ops::Range, time::SystemTime};

use serde_json::{Value, json};

use crate::{
    limiter::threshold_watch::Reached,
    model::{Key, LATEST_MS, Limit, Window, to_time},
};

/// A key has used a share of its limit. See [`LimiterBuilder::on_threshold`](crate::LimiterBuilder::on_threshold).
#[derive(Clone, Debug)]
pub struct Threshold {
    id: String,
    limit: Limit,
    key: Key,
    percent: u32,
    used: u64,
    pub(super) window: Window,
}

impl Threshold {
    /// Stays the same if the event is announced again, so use it as an idempotency key. It names the limit, the key, the start
    /// of the window, the limit's amount and the percentage. After an upgrade, 80% of the new amount is a new event.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The limit, with the quota that was applied.
    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    /// The key.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The percentage, as it was given to [`notify_at`](Limit::notify_at).
    pub fn percent(&self) -> u32 {
        self.percent
    }

    /// The units that the key had used when this was noticed.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The billing period or the window.
    pub fn window(&self) -> Range<SystemTime> {
        to_time(self.window.start)..to_time(self.window.end)
    }

    fn new(limit: Limit, key: Key, percent: u32, used: u64, window: Window) -> Self {
        let amount = limit.quota().burst();
        let id = format!("{}/{key}/{}/{amount}/{percent}", limit.series().text(), window.start);
        Self { id, limit, key, percent, used, window }
    }

    /// The event as the outbox in Redis has it.
    pub(super) fn encode(&self) -> String {
        let event = json!({
            "limit": self.limit.name(),
            "quota": self.limit.quota().to_string(),
            "key": self.key.to_string(),
            "percent": self.percent,
            "used": self.used,
            "start_ms": self.window.start,
            "end_ms": self.window.end,
        });
        event.to_string()
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let event: Value = text.parse().ok()?;
        let limit = Limit::new(event["limit"].as_str()?, event["quota"].as_str()?.parse().ok()?);
        let key = Key::from_stored(event["key"].as_str()?).ok()?;
        let time = |name: &str| event[name].as_u64().map(|ms| ms.min(2 * LATEST_MS));
        let window = Window { start: time("start_ms")?, end: time("end_ms")? };
        Some(Self::new(
            limit,
            key,
            event["percent"].as_u64()?.try_into().ok()?,
            event["used"].as_u64()?,
            window,
        ))
    }
}

impl Threshold {
    pub(super) fn of(Reached { charge, percent, used, window }: Reached) -> Self {
        Self::new(charge.limit, charge.key, percent, used, window)
    }
}
