//! Where proto3's JSON differs from what serde does by itself.

use prost_types::{Duration, Struct, value::Kind};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use super::unit::Unit;

/// A null stands for the field's default.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    json: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(super) fn count<'de, D: Deserializer<'de>>(json: D) -> Result<u32, D::Error> {
    Ok(optional_count(json)?.unwrap_or(0))
}

pub(super) fn optional_count<'de, D: Deserializer<'de>, T: TryFrom<u64>>(
    json: D,
) -> Result<Option<T>, D::Error> {
    let invalid = || D::Error::custom("a count must be a whole number from 0 up, within its field's range");
    Option::<Value>::deserialize(json)?.map(|value| whole_number(&value).ok_or_else(invalid)).transpose()
}

/// A number may be in quotes, as one of 64 bits usually is.
fn whole_number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok()
}

/// A unit's name or its number. Anything else is Envoy's UNKNOWN, which is refused where it is used.
pub(super) fn read_unit<'de, D: Deserializer<'de>>(json: D) -> Result<i32, D::Error> {
    let value = Value::deserialize(json)?;
    Ok(value
        .as_str()
        .and_then(Unit::named)
        .map(|unit| unit.number)
        .or_else(|| whole_number(&value))
        .unwrap_or(0))
}

pub(super) fn write_unit<S: Serializer>(unit: &i32, json: S) -> Result<S::Ok, S::Error> {
    Unit::numbered(*unit).map(|unit| unit.name.to_uppercase()).serialize(json)
}

pub(super) fn read_text<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<u8>, D::Error> {
    or_default(json).map(String::into_bytes)
}

pub(super) fn write_text<S: Serializer>(bytes: &[u8], json: S) -> Result<S::Ok, S::Error> {
    json.serialize_str(&String::from_utf8_lossy(bytes))
}

pub(super) fn write_code<S: Serializer>(code: &i32, json: S) -> Result<S::Ok, S::Error> {
    json.serialize_str(match code {
        1 => "OK",
        _ => "OVER_LIMIT",
    })
}

pub(super) fn write_duration<S: Serializer>(time: &Option<Duration>, json: S) -> Result<S::Ok, S::Error> {
    time.map(|time| format!("{}s", time.seconds)).serialize(json)
}

pub(super) fn write_metadata<S: Serializer>(fields: &Option<Struct>, json: S) -> Result<S::Ok, S::Error> {
    fields.clone().map(to_json).serialize(json)
}

fn to_json(fields: Struct) -> Value {
    fields.fields.into_iter().map(|(key, value)| (key, value_to_json(value))).collect()
}

fn value_to_json(value: prost_types::Value) -> Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::NumberValue(number)) if number as i64 as f64 == number => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(value_to_json).collect(),
        Some(Kind::StructValue(fields)) => to_json(fields),
    }
}
