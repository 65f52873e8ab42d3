//! The JSON lines of Caddy, Traefik, Envoy and Istio, and of nginx with its variables' names.

use std::borrow::{Borrow, Cow};

use foldhash::HashMap;
use http::{HeaderName, Method, StatusCode, Uri, header::HOST};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::line::{self, Headers, Line, Reader, Unread};
use crate::request_target;

// Each writer's name for a field. The first that has a value wins.
const TIME: &[&str] = &[
    "ts",
    "StartUTC",
    "start_time",
    "msec",
    "time_iso8601",
    "time_local",
    "time",
    "timestamp",
    "@timestamp",
];
const STATUS: &[&str] = &["status", "DownstreamStatus", "response_code"];
const METHOD: &[&str] = &["method", "RequestMethod", "request_method"];
const TARGET: &[&str] = &["request_uri", "RequestPath", "x-envoy-origin-path"];
const PATH: &[&str] = &["uri", "path"];
const QUERY: &[&str] = &["args", "query_string", "request_query"];
const HOSTS: &[&str] = &["host", "RequestHost", ":authority", "authority", "http_host", "vhost"];
/// In nginx-proxy's lines `client_ip` is the forwarding header, and in Caddy's it is the client.
const SENDER: &[&str] = &[
    "remote_addr",
    "ClientHost",
    "downstream_remote_address",
    "client_ip",
    "remote_ip",
    "http_x_forwarded_for",
    "x_forwarded_for",
];

#[derive(Deserialize)]
struct Object<'a>(#[serde(borrow)] HashMap<Name<'a>, &'a RawValue>);

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl Borrow<str> for Name<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

pub(super) fn read(text: &str, reader: &mut Reader) -> Result<Line, Unread> {
    let top = Object::parse(text).ok_or(Unread::NoRequest)?;
    // Caddy describes a request in its other logs too, such as that of errors.
    let is_access = |logger: Cow<'_, str>| logger.starts_with("http.log.access");
    let inner = top.object("request");
    if inner.is_some() && !top.text(&["logger"]).is_none_or(is_access) {
        return Err(Unread::NoRequest);
    }
    let request = inner.as_ref().unwrap_or(&top);
    let at = TIME.iter().find_map(|name| reader.any_time(&top.text(&[name])?));
    let (at, (method, target)) = at.zip(request.method_and_target()).ok_or(Unread::NoRequest)?;
    let own_headers = request.object("headers").filter(|_| !reader.wanted.is_empty());
    let mut headers = Headers::new();
    for name in &reader.wanted {
        let values = match name == HOST {
            true => Vec::from_iter(request.text(HOSTS)),
            false => own_headers.as_ref().unwrap_or(request).header(name),
        };
        values.iter().for_each(|value| reader.keep(&mut headers, name.as_str(), value.as_bytes()));
    }
    let client = reader.sender(&request.text(SENDER).ok_or(Unread::NoClient)?, &mut headers)?;
    let status = top.text(STATUS).and_then(|code| StatusCode::from_bytes(code.as_bytes()).ok());
    Ok(Line { at, client, method, target, headers, status })
}

impl<'a> Object<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    fn object(&self, name: &str) -> Option<Self> {
        Self::parse(Some(self.0.get(name)?.get()).filter(|json| json.starts_with('{'))?)
    }

    /// The first of these fields that has a text or a number.
    fn text(&self, names: &[&str]) -> Option<Cow<'a, str>> {
        names.iter().find_map(|name| text(self.0.get(*name)?).filter(|text| !matches!(&**text, "" | "-")))
    }

    fn method_and_target(&self) -> Option<(Method, Uri)> {
        let whole = self.text(&["request"]).and_then(|request| line::request_line(request.as_bytes()));
        whole.or_else(|| {
            let with_query = || match (self.text(PATH)?, self.text(QUERY)) {
                (path, Some(query)) if !path.contains('?') => Some(format!("{path}?{query}").into()),
                (path, _) => Some(path),
            };
            let target = self.text(TARGET).or_else(with_query)?;
            Some((self.text(METHOD)?.parse().ok()?, request_target::read(target.as_bytes())?))
        })
    }

    /// A header's values. Traefik puts `request_` before its name, nginx `http_`, and some write `_` for `-`.
    fn header(&self, name: &HeaderName) -> Vec<Cow<'a, str>> {
        let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        let is_it = |field: &str| {
            let bare =
                ["request_", "http_", ""].iter().find_map(|start| field.strip_prefix(start)).unwrap_or(field);
            bare.bytes().map(fold).eq(name.as_str().bytes().map(fold))
        };
        let field = self.0.iter().filter(|(field, _)| is_it(&field.0)).min_by_key(|(field, _)| &field.0);
        let Some((_, value)) = field else { return Vec::new() };
        text(value)
            .map(|text| vec![text])
            .or_else(|| serde_json::from_str(value.get()).ok())
            .unwrap_or_default()
    }
}

fn text(value: &RawValue) -> Option<Cow<'_, str>> {
    let json = value.get();
    match json.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        Some(text) if text.contains('\\') => serde_json::from_str(json).ok().map(Cow::Owned),
        Some(text) => Some(text.into()),
        None => json.starts_with(|c: char| c.is_ascii_digit()).then_some(json.into()),
    }
}
