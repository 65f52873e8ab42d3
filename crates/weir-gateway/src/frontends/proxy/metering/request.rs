//! Makes sure that a request to a language model gets a response that has its usage.
//!
//! Whatever the gateway and the upstream might read differently is refused. A client could otherwise show the gateway a request
//! without a stream, and the upstream one that streams without usage.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Providers take requests of up to about this size, images included.
pub(super) const MAX_BODY_BYTES: usize = 32 << 20;
const MAX_FIELDS: usize = 1024;

/// What a request's path says about it, in any spelling that some server would take.
#[derive(Clone, Copy, Default)]
pub(super) struct Endpoint {
    /// OpenAI's chat and completions, whose streams have usage only on request.
    pub(super) is_completions: bool,
    /// OpenAI's responses, which have no usage if they run in the background.
    pub(super) is_responses: bool,
    /// It generates text or embeddings, so the tokens of a success without usage can be estimated.
    pub(super) generates: bool,
    /// It names a stored completion, whose usage was billed when it was made.
    pub(super) is_stored: bool,
    /// It only counts a prompt's tokens, so a success without usage is free.
    pub(super) counts_tokens: bool,
}

impl Endpoint {
    pub(super) fn of(path: &str) -> Self {
        let path = percent_decode_str(path).decode_utf8_lossy().to_lowercase();
        let last = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let generating =
            ["completions", "responses", "messages", "embeddings", "generatecontent", "embedcontent"];
        let is_id = last.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let is_stored =
            is_id && last.starts_with("chatcmpl") && path.ends_with(&format!("/completions/{last}"));
        let counting = ["/messages/count_tokens", "/responses/input_tokens", ":counttokens"];
        Self {
            is_completions: path.contains("completions"),
            is_responses: path.contains("responses"),
            generates: generating.iter().any(|name| last.contains(name)),
            is_stored,
            counts_tokens: counting.iter().any(|end| path.ends_with(end)),
        }
    }
}

/// Returns the `body` with `stream_options.include_usage` set, or `None` if it needs no change. An error says why the request
/// is refused.
pub(super) fn ask_for_usage(body: &[u8], endpoint: Endpoint) -> Result<Option<String>, &'static str> {
    let request: Object<'_> =
        serde_json::from_slice(body).map_err(|_| "the request's body must be one JSON object, in UTF-8")?;
    if endpoint.is_responses && request.flag("background")? {
        return Err(
            "a response that runs in the background cannot be billed; remove `background`, or use `stream`",
        );
    }
    let options = match request.get("stream_options")?.filter(|options| *options != "null") {
        Some(options) => serde_json::from_str(options).map_err(|_| "`stream_options` must be an object")?,
        None => Object(Vec::new()),
    };
    let has_usage = options.flag("include_usage")?;
    if !request.flag("stream")? || !endpoint.is_completions || has_usage {
        return Ok(None);
    }
    Ok(Some(request.with("stream_options", &options.with("include_usage", "true"))))
}

/// An object's fields in order, with each value as it was written.
struct Object<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Object<'a> {
    /// Servers disagree on which of two fields counts, and Go's JSON ignores the case of names.
    fn get(&self, name: &str) -> Result<Option<&'a str>, &'static str> {
        let is_alike = |other: &str| other.to_uppercase().to_lowercase() == name;
        let mut fields = self.0.iter().filter(|(other, _)| is_alike(other));
        match (fields.next(), fields.next()) {
            (None, _) => Ok(None),
            (Some((other, value)), None) if other == name => Ok(Some(value.get())),
            _ => Err(
                "give `stream`, `stream_options`, `include_usage` and `background` at most once, and in lower case",
            ),
        }
    }

    /// Some servers take `1` or `"yes"` for true.
    fn flag(&self, name: &str) -> Result<bool, &'static str> {
        match self.get(name)? {
            Some("true") => Ok(true),
            Some("false" | "null") | None => Ok(false),
            Some(_) => Err("`stream`, `include_usage` and `background` must be true or false"),
        }
    }

    /// The object as JSON, with the field of this `name` set to `value`.
    fn with(&self, name: &str, value: &str) -> String {
        let mut json = String::from("{");
        for (other, value) in self.0.iter().filter(|(other, _)| other != name) {
            let quoted = serde_json::Value::from(other.as_str()).to_string();
            json.extend([&quoted, ":", value.get(), ","]);
        }
        json.extend(["\"", name, "\":", value, "}"]);
        json
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object(Vec::new()))
    }
}

/// A map would keep only one of two fields that have the same name.
impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            if self.0.len() == MAX_FIELDS {
                return Err(serde::de::Error::custom("too many fields"));
            }
            self.0.push(field);
        }
        Ok(self)
    }
}
