//! The JSON lines of Caddy, Traefik and Envoy.

use std::borrow::Cow;

use foldhash::HashMap;
use http::{HeaderName, StatusCode, header::HOST};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use serde_json::value::RawValue;

use super::line::{self, Line, Reader};
use crate::request_target;

/// An object whose values are read only when they are asked for.
struct Object<'a>(HashMap<&'a str, &'a RawValue>);

/// What one writer calls each field. The first that a line has counts.
struct Fields {
    client: &'static [&'static str],
    method: &'static [&'static str],
    target: &'static [&'static str],
    host: &'static [&'static str],
    /// What stands before a header's name.
    header: &'static str,
}

const CADDY: Fields = Fields {
    client: &["client_ip", "remote_ip", "remote_addr"],
    method: &["method"],
    target: &["uri"],
    host: &["host"],
    header: "",
};
const TRAEFIK: Fields = Fields {
    client: &["ClientHost"],
    method: &["RequestMethod"],
    target: &["RequestPath"],
    host: &["RequestHost"],
    header: "request_",
};
const ENVOY: Fields = Fields {
    client: &["downstream_remote_address"],
    method: &["method"],
    target: &["x-envoy-origin-path", "path"],
    host: &[":authority", "authority"],
    header: "",
};

pub(super) fn read(text: &str, reader: &mut Reader) -> Option<Line> {
    let top = Object::parse(text)?;
    let (name, at) =
        ["StartUTC", "start_time", "ts"].into_iter().find_map(|name| Some((name, top.0.get(name)?)))?;
    let (fields, status, nested) = match name {
        "StartUTC" => (TRAEFIK, "DownstreamStatus", None),
        "start_time" => (ENVOY, "response_code", None),
        _ => (CADDY, "status", Some(top.object("request")?)),
    };
    let request = nested.as_ref().unwrap_or(&top);

    // Traefik can give a whole forwarding chain, whose last address is the one that a proxy vouches for.
    let client = line::address(request.text(fields.client)?.rsplit(',').next()?.trim())?;
    let (method, target) = (
        request.text(fields.method)?.parse().ok()?,
        request_target::read(request.text(fields.target)?.as_bytes())?,
    );
    let status = top
        .0
        .get(status)
        .and_then(|code| StatusCode::from_bytes(code.get().trim_matches('"').as_bytes()).ok());
    let mut headers = Vec::new();
    for name in &reader.wanted {
        let values = match &nested {
            _ if name == HOST => Vec::from_iter(request.text(fields.host).map(Cow::into_owned)),
            Some(request) => {
                request.object("headers").map(|headers| headers.header("", name)).unwrap_or_default()
            }
            None => request.header(fields.header, name),
        };
        headers.extend(
            values.iter().filter_map(|value| Some((name.clone(), line::header_value(value.as_bytes())?))),
        );
    }
    Some(Line { at: time(at, reader)?, client, method, target, headers, status })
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

impl<'a> Object<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok().map(Self)
    }

    fn object(&self, name: &str) -> Option<Self> {
        Self::parse(self.0.get(name)?.get())
    }

    fn text(&self, names: &[&str]) -> Option<Cow<'a, str>> {
        names.iter().find_map(|name| string(self.0.get(name)?).filter(|text| !text.is_empty()))
    }

    /// The values of a header, which may be a text or a list.
    fn header(&self, prefix: &str, name: &HeaderName) -> Vec<String> {
        let is_it = |field: &str| {
            field.strip_prefix(prefix).is_some_and(|field| field.eq_ignore_ascii_case(name.as_str()))
        };
        let Some((_, value)) = self.0.iter().find(|(field, _)| is_it(field)) else { return Vec::new() };
        string(value).map_or_else(
            || serde_json::from_str(value.get()).unwrap_or_default(),
            |text| vec![text.into_owned()],
        )
    }
}
