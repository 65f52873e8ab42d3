//! The two calls of a billing job: read usage, and record it.

use std::{pin::pin, time::SystemTime};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Path, Query, rejection::QueryRejection},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tower_weir::{BoxError, Charge, Key, Limit, Limiter, StoreErrorKind, internal};

use super::input::{JsonBody, Values};
use crate::{
    console::{
        error::ApiError,
        state::{Current, Peer},
    },
    operator::{
        Catalog, Named, Target,
        reports::{self, Period, Reports, Span, parse_date},
        target::out_of_reach,
    },
};

/// A key that is a secret comes in this header, as URLs are logged.
const KEY_HEADER: &str = "x-weir-key";
const MAX_UNITS: u64 = 1 << 40;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Question {
    key: Option<String>,
    #[serde(default)]
    stored: bool,
    period: Option<Period>,
    from: Option<String>,
    to: Option<String>,
    by: Option<By>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum By {
    Day,
}

/// Answers with a line of JSON for each key. If a later key cannot be read, the response is broken off, so that no client takes
/// a part of the list for the whole.
pub(super) async fn read(
    Extension(current): Extension<Current>,
    Path(name): Path<String>,
    question: Result<Query<Question>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let Query(question) = question?;
    let named = question.named(&current, &current.limit(&name)?, &headers)?;
    let span = question.span()?;
    let (lines, mut received) = mpsc::channel(64);
    tokio::spawn(async move {
        if let Err(error) = send_reports(&current.catalog, &named, span, question.by.is_some(), &lines).await
        {
            let _ = lines.send(Err(error)).await;
        }
    });

    let first = received.recv().await.transpose()?;
    let rest = stream::poll_fn(move |cx| received.poll_recv(cx));
    let rest = rest.inspect_err(|error| tracing::warn!(%error, "a list of usage was broken off"));
    let body = Body::from_stream(stream::iter(first.map(Ok)).chain(rest));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

async fn send_reports(
    catalog: &Catalog,
    named: &Named,
    span: Span,
    by_day: bool,
    lines: &mpsc::Sender<Result<String, BoxError>>,
) -> Result<(), BoxError> {
    let reports = Reports::open(catalog, named, span).await?;
    let mut stream = pin!(reports.stream());
    while let Some(report) = stream.try_next().await? {
        lines
            .send(Ok(format!("{}\n", reports::to_json(&report?, by_day)?)))
            .await
            .map_err(|_| "the client has gone")?;
    }
    Ok(())
}

impl Question {
    fn named(&self, current: &Current, limit: &Limit, headers: &HeaderMap) -> Result<Named, ApiError> {
        let in_headers = headers
            .get_all(KEY_HEADER)
            .iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
        let mut key = Vec::from_iter(in_headers);
        if let Some(value) = &self.key {
            let counters = current.catalog.counters(limit.name(), &[value]).unwrap_or_default();
            let is_secret = !self.stored
                && !counters.is_empty()
                && counters.iter().all(|(_, key)| key.to_string().starts_with("s:"));
            if is_secret || !key.is_empty() {
                return Err(ApiError::bad_request(
                    "a key that is a secret goes in the header X-Weir-Key, and not in the URL too",
                ));
            }
            key.push(value.clone());
        }
        Ok(Named { limit: limit.name().to_owned(), key, stored: self.stored })
    }

    fn span(&self) -> Result<Span, ApiError> {
        let [from, to] = [&self.from, &self.to].map(|date| date.as_deref().map(parse_date).transpose());
        let [from, to] = [from.map_err(ApiError::bad_request)?, to.map_err(ApiError::bad_request)?];
        if self.period.is_some() && from.or(to).is_some() {
            return Err(ApiError::bad_request("give either `period`, or `from` and `to`"));
        }
        Ok(Span { period: self.period.unwrap_or_default(), from, to })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Event {
    key: Values,
    #[serde(default)]
    stored: bool,
    /// A refund has negative units.
    units: i64,
    id: String,
    /// When the units were used, if that was earlier.
    made_at: Option<String>,
}

pub(super) async fn record(
    Extension(current): Extension<Current>,
    Extension(Peer(peer)): Extension<Peer>,
    Path(name): Path<String>,
    JsonBody(Event { key, stored, units, id, made_at }): JsonBody<Event>,
) -> Result<Json<Value>, ApiError> {
    current.check_may_change()?;
    current.limit(&name)?;
    if id.trim().is_empty() || !(1..MAX_UNITS).contains(&units.unsigned_abs()) {
        return Err(ApiError::bad_request(format!(
            "give an `id`, and `units` other than 0 and under {MAX_UNITS}"
        )));
    }
    let made_at = made_at.as_deref().map(parse_date).transpose().map_err(ApiError::bad_request)?;
    if made_at.is_some_and(|time| time > SystemTime::now()) {
        return Err(ApiError::bad_request(
            "`made_at` is in the future; leave it out for usage that is made now",
        ));
    }
    let named = key.under(name, stored);
    let Target { limiter, counters, .. } = Target::find(&current.catalog, &named).await?;
    // An address stands for the client at it, as it does in an override.
    let (limit, key) = counters.last().ok_or_else(|| ApiError::bad_request("the key names no counter"))?;
    if internal::is_per_instance(limit) {
        return Err(out_of_reach(limit).into());
    }
    if limit.quota().algorithm() == tower_weir::Algorithm::Concurrent {
        return Err(ApiError::bad_request("this limit counts requests in flight, which cannot be recorded"));
    }

    let is_refund = units < 0;
    let conflict = || {
        ApiError::new(
            StatusCode::CONFLICT,
            "this id was used with other units; give each event an id of its own",
        )
    };
    if internal::knows_id(&limiter, limit, key, &id, !is_refund).await? {
        return Err(conflict());
    }
    let is_billed = internal::is_billing_period(limit.quota());
    if made_at.is_some() && !is_billed {
        return Err(ApiError::bad_request("only a billing period has a history, so leave out `made_at`"));
    }
    if is_refund && is_billed && !internal::knows_id(&limiter, limit, key, &id, true).await? {
        check_refund(&limiter, limit, key, units.unsigned_abs(), made_at.unwrap_or_else(SystemTime::now))
            .await?;
    }
    let charge = Charge::new(limit, key).cost(units.unsigned_abs()).once(&id);
    let charge = [match made_at {
        Some(time) => charge.made_at(time),
        None => charge,
    }];
    let usages = match if is_refund { limiter.refund(charge).await } else { limiter.record(charge).await } {
        Err(error) if error.kind() == StoreErrorKind::Invalid => return Err(conflict()),
        result => result?,
    };
    tracing::info!(%peer, limit = limit.name(), %key, units, id, "the console has recorded usage");
    Ok(Json(
        json!({ "limit": limit.name(), "key": key.to_string(), "used": usages.first().map(tower_weir::Usage::used) }),
    ))
}

/// Redis stops a refund at zero. A billing job must hear of that, and not take the whole refund as made.
async fn check_refund(
    limiter: &Limiter,
    limit: &Limit,
    key: &Key,
    units: u64,
    time: SystemTime,
) -> Result<(), ApiError> {
    let Some(window) = internal::in_force(limiter, limit, key).quota().window_at(time) else { return Ok(()) };
    let report = limiter.report(limit, key, window).await?;
    let used = report.units() + report.credits() + report.restored();
    if units > used {
        let problem = format!(
            "only {used} units were used in that billing period; refund no more, or give an earlier period's time as `made_at`"
        );
        return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, problem));
    }
    Ok(())
}
