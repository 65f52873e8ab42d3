//! The calls that change nothing.

use std::{collections::BTreeSet, time::SystemTime};

use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use tower_weir::{
    Key, Override,
    internal::{self, Activity, Refusals, Totals},
};

use super::input::{JsonBody, Since, StoredKey};
use crate::{
    console::{
        error::ApiError,
        key_status::{self, LimitStatus, live_overrides},
        state::Current,
    },
    operator::refusals::{self, first_and_last},
};

type Reply = Result<Json<Value>, ApiError>;

const MAX_KEYS: usize = 100;

fn text(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(super) async fn refused(Extension(current): Extension<Current>, Since(since): Since) -> Reply {
    Ok(Json(refusals::to_json(&refusals::activity(&current.catalog, since).await?.refusals)))
}

pub(super) async fn activity(Extension(current): Extension<Current>, Since(since): Since) -> Reply {
    let activity = refusals::activity(&current.catalog, since).await?;
    let limit = |(name, buckets): (&String, &Vec<Totals>)| {
        let series = |count: fn(&Totals) -> u64| Vec::from_iter(buckets.iter().map(count));
        json!({
            "limit": name,
            "allowed": series(|totals| totals.allowed),
            "refused": series(|totals| totals.refused),
            "refused_in_shadow": series(|totals| totals.shadow),
        })
    };
    let instances = activity.instances.iter().map(|one| {
        json!({ "name": one.name, "reported_at": text(one.reported_at), "pending": one.pending, "problems": one.problems })
    });
    Ok(Json(json!({
        "start": text(activity.start),
        "step_seconds": activity.step.as_secs(),
        "limits": Value::from_iter(activity.limits.iter().map(limit)),
        "keys": Value::from_iter(activity.refusals.iter().take(MAX_KEYS).map(|one| refusals_json(&activity, one))),
        "instances": Value::from_iter(instances),
    })))
}

fn refusals_json(activity: &Activity, refusals: &Refusals) -> Value {
    let [first, last] = first_and_last(activity, refusals).map(text);
    json!({
        "limit": refusals.limit,
        "key": refusals.key.to_string(),
        "refused": refusals.total,
        "first": first,
        "last": last,
        "series": refusals::series(activity, refusals),
    })
}

pub(super) async fn limits(Extension(current): Extension<Current>) -> Json<Value> {
    let limits = current.catalog.limits();
    Json(
        limits
            .iter()
            .map(|limit| json!({ "limit": limit.name(), "rate": limit.quota().to_string() }))
            .collect(),
    )
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    value: String,
}

/// The stored keys that a plain value can stand for. If some of them are in use, it lists only those. The value can be a secret,
/// so it comes in a body.
pub(super) async fn find(
    Extension(current): Extension<Current>,
    JsonBody(search): JsonBody<Search>,
) -> Reply {
    let catalog = &current.catalog;
    let candidates = catalog.keys_for(search.value.trim());
    let activity = refusals::activity(catalog, internal::ACTIVITY_KEPT).await;
    let refused = BTreeSet::from_iter(
        activity.iter().flat_map(|activity| &activity.refusals).map(|one| one.key.to_string()),
    );
    let mut in_use = Vec::new();
    for key in &candidates {
        if refused.contains(&key.to_string())
            || key_status::read(catalog, key).await?.iter().any(LimitStatus::is_in_use)
        {
            in_use.push(key.clone());
        }
    }
    if in_use.is_empty() {
        let of_customer = catalog.customer_keys(search.value.trim()).await.into_iter().map(|(_, key)| key);
        for key in of_customer {
            if !in_use.contains(&key) {
                in_use.push(key);
            }
        }
    }
    let keys = if in_use.is_empty() { candidates } else { in_use };
    Ok(Json(keys.iter().map(Key::to_string).collect()))
}

pub(super) async fn key(
    Extension(current): Extension<Current>,
    StoredKey(key): StoredKey,
    Since(since): Since,
) -> Reply {
    let statuses = key_status::read(&current.catalog, &key).await?;
    let activity = refusals::activity(&current.catalog, since).await.ok();
    let refusals = activity.iter().flat_map(|activity| {
        let own = activity.refusals.iter().filter(|one| one.key == key);
        own.map(move |one| refusals_json(activity, one))
    });
    let limits = Value::from_iter(statuses.iter().map(status_json));
    Ok(Json(json!({ "key": key.to_string(), "limits": limits, "refusals": Value::from_iter(refusals) })))
}

/// What depends on a plan that is not known is `null`.
fn status_json(status: &LimitStatus) -> Value {
    let known = status.usage.as_ref().filter(|_| status.is_plan_known);
    let is_capped = |usage: &&tower_weir::Usage| {
        !internal::is_uncapped(usage.limit().quota()) && !usage.limit().quota().is_unlimited()
    };
    json!({
        "limit": status.limit.name(),
        "plan_is_known": status.is_plan_known,
        "rate": known.map(|usage| if is_capped(&usage) { usage.limit().quota().to_string() } else { "unlimited".to_owned() }),
        "used": status.usage.as_ref().map(tower_weir::Usage::used),
        "remaining": known.filter(is_capped).map(tower_weir::Usage::remaining),
        "blocked_for_ms": status.blocked_for.map(|time| time.as_millis() as u64),
        "overrides": Value::from_iter(status.overrides.iter().map(override_json)),
        "period": status.report,
    })
}

fn override_json(one: &Override) -> Value {
    json!({ "limit": one.limit_name(), "key": one.key().to_string(), "rate": one.quota().to_string(), "ends": one.ends().map(text) })
}

pub(super) async fn overrides(Extension(current): Extension<Current>) -> Reply {
    let limiter = current.catalog.limiter()?;
    let overrides = live_overrides(&limiter).await?;
    let blocks = internal::named_blocks(&limiter).into_iter();
    let blocks = blocks.map(|(limit, key, left)| json!({ "limit": limit, "key": key.to_string(), "ends": text(SystemTime::now() + left) }));
    Ok(Json(
        json!({ "overrides": Value::from_iter(overrides.iter().map(override_json)), "blocks": Value::from_iter(blocks) }),
    ))
}
