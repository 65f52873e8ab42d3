//! The response's dynamic metadata.

use prost_types::{ListValue, Struct, value::Kind};
use serde_json::{Map, Value, json};

use super::{
    messages::{Descriptor, Request},
    unit::Unit,
};

/// Describes the request, with the `metadata` of each limit that it passed.
pub(super) fn describe<'a>(
    request: &Request,
    passed: impl Iterator<Item = &'a Map<String, Value>>,
) -> Struct {
    let mut fields = Map::from_iter([
        ("domain".to_owned(), request.domain.as_str().into()),
        ("descriptors".to_owned(), request.descriptors.iter().map(descriptor).collect()),
    ]);
    if request.hits_addend != 0 {
        fields.insert("hitsAddend".to_owned(), request.hits_addend.into());
    }
    let mut metadata = Map::new();
    passed.for_each(|more| merge(&mut metadata, more));
    if !metadata.is_empty() {
        fields.insert("metadata".to_owned(), metadata.into());
    }
    to_struct(fields)
}

fn descriptor(descriptor: &Descriptor) -> Value {
    let entries = descriptor
        .entries
        .iter()
        .map(|entry| format!("{}={}", entry.key, String::from_utf8_lossy(&entry.value)));
    let mut fields = json!({ "entries": Value::from_iter(entries) });
    if let Some(limit) = &descriptor.limit {
        let unit = Unit::numbered(limit.unit).map_or("unknown", |unit| unit.name).to_uppercase();
        fields["limit"] = format!("requests_per_unit:{} unit:{unit}", limit.requests_per_unit).into();
    }
    if let Some(hits) = descriptor.hits_addend {
        fields["hitsAddend"] = hits.into();
    }
    fields
}

/// The first value wins, and maps are merged all the way down.
fn merge(into: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (key, value) in more {
        match (into.get_mut(key), value) {
            (Some(Value::Object(known)), Value::Object(more)) => merge(known, more),
            (Some(_), _) => {}
            (None, _) => _ = into.insert(key.clone(), value.clone()),
        }
    }
}

fn to_struct(fields: Map<String, Value>) -> Struct {
    Struct { fields: fields.into_iter().map(|(key, value)| (key, to_value(value))).collect() }
}

fn to_value(value: Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(flag),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.into_iter().map(to_value).collect() })
        }
        Value::Object(fields) => Kind::StructValue(to_struct(fields)),
    };
    prost_types::Value { kind: Some(kind) }
}
