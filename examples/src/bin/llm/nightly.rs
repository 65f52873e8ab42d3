//! The job that reports each day's usage to the billing provider. It is safe to repeat, and to run on every instance.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tower_weir::{BoxError, Limiter};

use crate::billing::Billing;

pub(crate) const DAY: Duration = Duration::from_secs(86_400);
/// Usage from an outage and refunds can arrive late, so so many days are reported again each night.
const DAYS_AGAIN: u32 = 7;

/// Stands in for the billing provider. It has the units and the credits of each organisation and date.
#[derive(Clone, Default)]
pub(crate) struct Provider(pub(crate) Arc<Mutex<BTreeMap<String, [u64; 2]>>>);

/// The UTC midnight that was so many `days` before today's.
pub(crate) fn midnight(days: u32) -> SystemTime {
    let today = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY.as_secs();
    SystemTime::UNIX_EPOCH + DAY * (today as u32).saturating_sub(days)
}

pub(crate) async fn run(limiter: &Limiter, billing: &Billing, provider: &Provider) -> Result<(), BoxError> {
    for row in billing.rows() {
        let (tokens, key) = row.tokens()?;
        let report = limiter.report(&tokens, &key, midnight(DAYS_AGAIN)..midnight(0) + DAY).await?;
        // Each day's total is set, and never added to. That is what makes a second run harmless.
        for start in (0..=DAYS_AGAIN).map(midnight) {
            let day = report.days().find(|day| day.time().start == start);
            let name = format!("{} {:.10}", row.name, humantime::format_rfc3339(start).to_string());
            provider.0.lock().insert(name, day.map_or([0, 0], |day| [day.units(), day.credits()]));
        }
        // If Redis ever loses its data, only the credits that are spent after this can come back.
        let credits_spent = limiter.peek(&tokens, &key).await?.credits_spent();
        billing.update(row.name, |row| row.credits_spent = credits_spent).await;
    }
    Ok(())
}

pub(crate) async fn every_night(limiter: Limiter, billing: Billing, provider: Provider) {
    loop {
        tokio::time::sleep((midnight(0) + DAY).duration_since(SystemTime::now()).unwrap_or(DAY)).await;
        if let Err(error) = run(&limiter, &billing, &provider).await {
            tracing::error!(%error, "the nightly job failed; the next run reports these days too");
        }
    }
}
