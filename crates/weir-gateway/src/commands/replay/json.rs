//! The JSON lines of Caddy, Traefik and Envoy.

use std::{borrow::Cow, collections::HashMap};

use http::{HeaderName, StatusCode, header::HOST};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::line::{self, Line, Reader};
use crate::request_target;

type Field<'a> = Option<&'a RawValue>;

/// The fields of all three writers. A line has those of one.
#[derive(Deserialize)]
struct Record<'a> {
    #[serde(borrow, alias = "StartUTC", alias = "start_time")]
    ts: Field<'a>,
    #[serde(alias = "DownstreamStatus", alias = "response_code")]
    status: Field<'a>,
    /// Caddy has the fields that follow in here.
    request: Option<Box<Record<'a>>>,
    #[serde(alias = "ClientHost", alias = "downstream_remote_address")]
    client_ip: Field<'a>,
    #[serde(alias = "remote_addr")]
    remote_ip: Field<'a>,
    #[serde(alias = "RequestMethod")]
    method: Field<'a>,
    #[serde(alias = "RequestPath", alias = "x-envoy-origin-path")]
    uri: Field<'a>,
    path: Field<'a>,
    #[serde(alias = "RequestHost", alias = ":authority")]
    host: Field<'a>,
    authority: Field<'a>,
    headers: Field<'a>,
}

pub(super) fn read(text: &str, reader: &mut Reader) -> Option<Line> {
    let top: Record<'_> = serde_json::from_str(text).ok()?;
    let request = top.request.as_deref().unwrap_or(&top);

    // Traefik can give a whole forwarding chain, whose last address is the one that a proxy vouches for.
    let client = line::address(first([request.client_ip, request.remote_ip])?.rsplit(',').next()?.trim())?;
    let method = string(request.method?)?.parse().ok()?;
    let target = request_target::read(first([request.uri, request.path])?.as_bytes())?;
    let status =
        top.status.and_then(|code| StatusCode::from_bytes(code.get().trim_matches('"').as_bytes()).ok());
    let mut headers = Vec::new();
    for name in &reader.wanted {
        let values = match name == HOST {
            true => Vec::from_iter(first([request.host, request.authority]).map(Cow::into_owned)),
            false => header(request.headers.map_or(text, RawValue::get), name).unwrap_or_default(),
        };
        headers.extend(
            values.iter().filter_map(|value| Some((name.clone(), line::header_value(value.as_bytes())?))),
        );
    }
    Some(Line { at: time(top.ts?, reader)?, client, method, target, headers, status })
}

/// The first of these fields that has some text.
fn first(fields: [Field<'_>; 2]) -> Option<Cow<'_, str>> {
    fields.into_iter().find_map(|field| string(field?).filter(|text| !text.is_empty()))
}

/// A header's values in a JSON `object`, where they may be a text or a list. Traefik puts `request_` before its name.
fn header(object: &str, name: &HeaderName) -> Option<Vec<String>> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    let is_it =
        |field: &str| field.strip_prefix("request_").unwrap_or(field).eq_ignore_ascii_case(name.as_str());
    let (_, value) = fields.into_iter().find(|(field, _)| is_it(field))?;
    string(value).map(|text| vec![text.into_owned()]).or_else(|| serde_json::from_str(value.get()).ok())
}

fn time(value: &RawValue, reader: &mut Reader) -> Option<u64> {
    let Some(text) = string(value) else {
        // A number is in seconds, or in the smaller unit that makes it a time before the year 5000.
        let number: f64 = value.get().parse().ok()?;
        let per_second =
            [1.0, 1e3, 1e6, 1e9].into_iter().find(|unit| (0.0..1e11).contains(&(number / unit)))?;
        return Some((number / per_second * 1e3).round() as u64);
    };
    let in_utc = || Offset::UTC.to_timestamp(text.replace('/', "-").parse::<DateTime>().ok()?).ok();
    match text.parse::<Timestamp>().ok().or_else(in_utc) {
        Some(time) => time.as_millisecond().try_into().ok(),
        None => reader.common_time(&text),
    }
}

fn string(value: &RawValue) -> Option<Cow<'_, str>> {
    let json = value.get();
    if json.contains('\\') {
        serde_json::from_str(json).ok().map(Cow::Owned)
    } else {
        serde_json::from_str(json).ok().map(Cow::Borrowed)
    }
}
