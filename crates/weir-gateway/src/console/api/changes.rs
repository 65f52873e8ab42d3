//! The calls that block, unblock, reset and override a key. Each answers once every instance follows the change, and logs it.

use std::time::Duration;

use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use tower_weir::{Key, internal};

use super::input::{JsonBody, Values};
use crate::{
    console::{
        error::ApiError,
        state::{Current, Peer},
    },
    operator::{self, Change, Named, Target},
};

type Reply = Result<Json<Value>, ApiError>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Request {
    /// Without it, `block` and `unblock` act under every limit that can have the key.
    limit: Option<String>,
    key: Values,
    #[serde(default)]
    stored: bool,
    #[serde(rename = "for")]
    time: Option<String>,
    rate: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum Action<'a> {
    Block(Duration),
    Unblock,
    Reset,
    Override(&'a str, Option<Duration>),
    ClearOverride,
}

type Call = (Extension<Current>, Extension<Peer>);

pub(super) async fn block(call: Call, JsonBody(request): JsonBody<Request>) -> Reply {
    let time = request.time()?.ok_or_else(|| ApiError::bad_request(r#"say how long, as in "for": "1h""#))?;
    change(call, request, Action::Block(time)).await
}

pub(super) async fn unblock(call: Call, JsonBody(request): JsonBody<Request>) -> Reply {
    change(call, request, Action::Unblock).await
}

pub(super) async fn reset(call: Call, JsonBody(request): JsonBody<Request>) -> Reply {
    change(call, request, Action::Reset).await
}

pub(super) async fn set_override(call: Call, JsonBody(mut request): JsonBody<Request>) -> Reply {
    let rate = request
        .rate
        .take()
        .ok_or_else(|| ApiError::bad_request(r#"give the rate, as in "rate": "5000/min""#))?;
    let time = request.time()?;
    change(call, request, Action::Override(&rate, time)).await
}

pub(super) async fn clear_override(call: Call, JsonBody(request): JsonBody<Request>) -> Reply {
    change(call, request, Action::ClearOverride).await
}

impl Request {
    fn time(&self) -> Result<Option<Duration>, ApiError> {
        self.time.as_deref().map(internal::parse_duration).transpose().map_err(ApiError::bad_request)
    }
}

async fn change(
    (Extension(current), Extension(Peer(peer))): Call,
    request: Request,
    action: Action<'_>,
) -> Reply {
    current.check_may_change()?;
    let mut all = Change::default();
    for named in targets(&current, request, action)? {
        let change = apply(&current, &named, action).await?;
        // The report has the key as it is stored, so no secret reaches the log.
        tracing::info!(%peer, change = change.report.trim_end(), "the console has made a change");
        all.report += &change.report;
        all.notes.extend(change.notes);
        all.in_force_after = all.in_force_after.max(change.in_force_after);
    }
    tokio::time::sleep(all.in_force_after).await;
    Ok(Json(json!({ "changes": Vec::from_iter(all.report.lines()), "notes": all.notes })))
}

fn targets(current: &Current, request: Request, action: Action<'_>) -> Result<Vec<Named>, ApiError> {
    let Request { limit, key, stored, .. } = request;
    match (limit, action) {
        // A block or an override can outlive its limit.
        (Some(limit), Action::ClearOverride | Action::Unblock) => Ok(vec![key.under(limit, stored)]),
        (Some(limit), _) => current.limit(&limit).map(|_| vec![key.under(limit, stored)]),
        (None, Action::Block(_) | Action::Unblock) => under_every_limit(current, &key.into_vec(), stored),
        (None, _) => Err(ApiError::bad_request("`limit` is missing; give the limit's name")),
    }
}

/// A pool stands for many tenants, and a limit in shadow refuses nobody, so both are left out.
fn under_every_limit(current: &Current, values: &[String], is_stored: bool) -> Result<Vec<Named>, ApiError> {
    let catalog = &current.catalog;
    let stored = match values {
        [stored] if is_stored => Some(Key::from_stored(stored.trim()).map_err(ApiError::bad_request)?),
        _ => None,
    };
    let plain = Vec::from_iter(values.iter().map(String::as_str));
    let mut targets = Vec::new();
    for limit in stored.as_ref().map_or_else(|| catalog.limits(), |key| catalog.limits_for(key)) {
        let keys = match &stored {
            Some(key) => vec![key.clone()],
            None => catalog
                .counters(limit.name(), &plain)
                .unwrap_or_default()
                .into_iter()
                .map(|(_, key)| key)
                .collect(),
        };
        let is_enforced =
            |key: &Key| !catalog.is_in_shadow(&limit, key) && catalog.blind_to(&limit, key, &plain).is_none();
        if !keys.is_empty() && keys.iter().all(is_enforced) && !internal::is_pool(&limit) {
            targets.push(Named { limit: limit.name().to_owned(), key: values.to_vec(), stored: is_stored });
        }
    }
    if targets.is_empty() {
        Err(ApiError::bad_request("no limit that is enforced sees this key"))
    } else {
        Ok(targets)
    }
}

async fn apply(current: &Current, named: &Named, action: Action<'_>) -> Result<Change, ApiError> {
    let catalog = &current.catalog;
    let target = || Target::find(catalog, named);
    Ok(match action {
        Action::Block(time) => operator::block::apply(&target().await?, time).await?,
        Action::Unblock => operator::unblock::apply(catalog, named).await?,
        Action::Reset => operator::reset::apply(&target().await?).await?,
        Action::Override(rate, time) => operator::overrides::set(&target().await?, rate, time).await?,
        Action::ClearOverride => operator::overrides::clear(catalog, named).await?,
    })
}
