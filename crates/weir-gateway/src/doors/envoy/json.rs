//! The messages as proto3 JSON.

use serde_json::{Map, Value, json};

use super::{
    messages::{CurrentLimit, Descriptor, Entry, OK, OwnLimit, Request, Response, Status},
    metadata,
    unit::Unit,
};

pub(super) fn read_request(bytes: &[u8]) -> Result<Request, String> {
    let value = serde_json::from_slice(bytes).map_err(|error| format!("invalid JSON: {error}"))?;
    let [domain, descriptors, hits] = fields(value, ["domain", "descriptors", "hits_addend"])?;
    Ok(Request {
        domain: text(domain)?,
        descriptors: list(descriptors, descriptor)?,
        hits_addend: number(&hits)?.unwrap_or(0),
    })
}

fn descriptor(value: Value) -> Result<Descriptor, String> {
    let [entries, limit, hits, is_negative] =
        fields(value, ["entries", "limit", "hits_addend", "is_negative_hits"])?;
    let entry = |value: Value| {
        let [key, value] = fields(value, ["key", "value"])?;
        Ok(Entry { key: text(key)?, value: text(value)?.into() })
    };
    Ok(Descriptor {
        entries: list(entries, entry)?,
        limit: (!limit.is_null()).then(|| own_limit(limit)).transpose()?,
        hits_addend: number(&hits)?,
        is_negative_hits: !is_negative.is_null()
            && is_negative.as_bool().ok_or("isNegativeHits must be true or false")?,
    })
}

fn own_limit(value: Value) -> Result<OwnLimit, String> {
    let [requests, unit, multiplier] = fields(value, ["requests_per_unit", "unit", "unit_multiplier"])?;
    let unit = unit.as_str().and_then(Unit::named).map(|unit| unit.number).or_else(|| number(&unit).ok()?);
    Ok(OwnLimit {
        requests_per_unit: number(&requests)?.unwrap_or(0),
        unit: unit.unwrap_or(0),
        unit_multiplier: number(&multiplier)?,
    })
}

/// The values of an object's fields, which may also be spelled in camel case.
fn fields<const N: usize>(value: Value, names: [&str; N]) -> Result<[Value; N], String> {
    let Value::Object(object) = value else {
        return Err(format!("expected an object with {}", names.join(", ")));
    };
    let mut values = names.map(|_| Value::Null);
    for (key, value) in object {
        let index =
            names.iter().position(|name| *name == key || name.replace('_', "").eq_ignore_ascii_case(&key));
        values
            [index.ok_or_else(|| format!("unknown field {key:.64?}; use one of {}", names.join(", ")))?] =
            value;
    }
    Ok(values)
}

fn list<T>(value: Value, read: impl Fn(Value) -> Result<T, String>) -> Result<Vec<T>, String> {
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.into_iter().map(read).collect(),
        _ => Err("descriptors and entries must be lists".to_owned()),
    }
}

fn text(value: Value) -> Result<String, String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        _ => Err("a domain, a key and a value must be text in quotes".to_owned()),
    }
}

/// A number may be in quotes, as one of 64 bits usually is.
fn number<T: TryFrom<u64>>(value: &Value) -> Result<Option<T>, String> {
    let whole =
        value.as_u64().or_else(|| value.as_str()?.parse().ok()).and_then(|number| number.try_into().ok());
    if whole.is_none() && !value.is_null() {
        Err("a count must be a whole number from 0 up, within its field's range".to_owned())
    } else {
        Ok(whole)
    }
}

pub(super) fn write_response(response: Response) -> String {
    let header =
        |header: Entry| json!({ "key": header.key, "value": String::from_utf8_lossy(&header.value) });
    let json = without_defaults([
        ("overallCode", code(response.overall_code)),
        ("statuses", response.statuses.into_iter().map(status).collect()),
        ("responseHeadersToAdd", response.response_headers_to_add.into_iter().map(header).collect()),
        ("dynamicMetadata", response.dynamic_metadata.map(metadata::to_json).into()),
    ]);
    json.to_string()
}

fn status(status: Status) -> Value {
    let limit = |limit: CurrentLimit| {
        without_defaults([
            ("name", limit.name.into()),
            ("requestsPerUnit", limit.requests_per_unit.into()),
            ("unit", Unit::numbered(limit.unit).map(|unit| unit.name.to_uppercase()).into()),
            ("unitMultiplier", limit.unit_multiplier.into()),
        ])
    };
    without_defaults([
        ("code", code(status.code)),
        ("currentLimit", status.current_limit.map(limit).into()),
        ("limitRemaining", status.limit_remaining.into()),
        ("durationUntilReset", status.duration_until_reset.map(|time| format!("{}s", time.seconds)).into()),
    ])
}

fn code(code: i32) -> Value {
    if code == OK { "OK" } else { "OVER_LIMIT" }.into()
}

fn without_defaults<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let is_set = |value: &Value| ![Value::Null, json!(0), json!(""), json!([])].contains(value);
    Map::from_iter(
        fields.into_iter().filter(|(_, value)| is_set(value)).map(|(name, value)| (name.to_owned(), value)),
    )
    .into()
}
