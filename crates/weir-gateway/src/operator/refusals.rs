//! Who has been refused, from the activity that every instance publishes.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tower_weir::{
    BoxError, ConfigError,
    internal::{self, Activity, Refusals},
};

use super::catalog::Catalog;

pub(crate) const DEFAULT_SINCE: &str = "15m";
/// The list in JSON has so many keys.
const MAX_LISTED: usize = 100;

pub(crate) fn parse_since(text: &str) -> Result<Duration, BoxError> {
    let since = internal::parse_duration(text).map_err(|error: ConfigError| error.to_string())?;
    if since > internal::ACTIVITY_KEPT {
        return Err("Redis keeps a day of activity; ask for 24h or less".into());
    }
    Ok(since)
}

pub(crate) async fn activity(catalog: &Catalog, since: Duration) -> Result<Activity, BoxError> {
    let activity = internal::activity(&catalog.limiter()?, since, &catalog.limits()).await;
    Ok(activity.ok_or("no activity is kept; remove `activity = false` from [store]")??)
}

pub(crate) fn to_json(refusals: &[Refusals]) -> Value {
    let row =
        |one: &Refusals| json!({ "limit": one.limit, "key": one.key.to_string(), "refused": one.total });
    refusals.iter().take(MAX_LISTED).map(row).collect()
}

/// When the bucket of this `index` starts.
pub(crate) fn bucket_start(activity: &Activity, index: usize) -> SystemTime {
    activity.start + activity.step * index as u32
}

/// About when the key was first and last refused, within the time that the activity covers.
pub(crate) fn first_and_last(activity: &Activity, refusals: &Refusals) -> [SystemTime; 2] {
    let [first, last] =
        [refusals.counts.first(), refusals.counts.last()].map(|count| count.map_or(0, |(index, _)| *index));
    [bucket_start(activity, first), bucket_start(activity, last + 1).min(activity.now)]
}

/// The key's refusals in every bucket.
pub(crate) fn series(activity: &Activity, refusals: &Refusals) -> Vec<u64> {
    let mut series = vec![0; activity.buckets];
    for &(index, count) in &refusals.counts {
        series[index] = count;
    }
    series
}
