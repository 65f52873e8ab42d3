//! The fields of `envoy.service.ratelimit.v3` that the service uses, as protobuf and as JSON.

use prost::Message;
use prost_types::{Duration, Struct};
use serde::{Deserialize, Serialize};

use super::json;

pub(super) const OK: i32 = 1;
pub(super) const OVER_LIMIT: i32 = 2;

#[derive(Clone, Message, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Request {
    #[prost(string, tag = "1")]
    #[serde(deserialize_with = "json::or_default")]
    pub(super) domain: String,
    #[prost(message, repeated, tag = "2")]
    #[serde(deserialize_with = "json::or_default")]
    pub(super) descriptors: Vec<Descriptor>,
    #[prost(uint32, tag = "3")]
    #[serde(alias = "hitsAddend", deserialize_with = "json::count")]
    pub(super) hits_addend: u32,
}

#[derive(Clone, Message, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Descriptor {
    #[prost(message, repeated, tag = "1")]
    #[serde(deserialize_with = "json::or_default")]
    pub(super) entries: Vec<Entry>,
    #[prost(message, optional, tag = "2")]
    pub(super) limit: Option<OwnLimit>,
    #[prost(message, optional, tag = "3")]
    #[serde(alias = "hitsAddend", deserialize_with = "json::optional_count")]
    pub(super) hits_addend: Option<u64>,
    #[prost(bool, tag = "4")]
    #[serde(alias = "isNegativeHits", deserialize_with = "json::or_default")]
    pub(super) is_negative_hits: bool,
}

/// An entry of a descriptor, or a header. Envoy copies values from requests, so one may be any bytes.
#[derive(Clone, Message, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Entry {
    #[prost(string, tag = "1")]
    #[serde(deserialize_with = "json::or_default")]
    pub(super) key: String,
    #[prost(bytes = "vec", tag = "2")]
    #[serde(deserialize_with = "json::read_text", serialize_with = "json::write_text")]
    pub(super) value: Vec<u8>,
}

#[derive(Clone, Message, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct OwnLimit {
    #[prost(uint32, tag = "1")]
    #[serde(alias = "requestsPerUnit", deserialize_with = "json::count")]
    pub(super) requests_per_unit: u32,
    #[prost(int32, tag = "2")]
    #[serde(deserialize_with = "json::read_unit")]
    pub(super) unit: i32,
    #[prost(message, optional, tag = "3")]
    #[serde(alias = "unitMultiplier", deserialize_with = "json::optional_count")]
    pub(super) unit_multiplier: Option<u32>,
}

#[derive(Clone, Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Response {
    #[prost(int32, tag = "1")]
    #[serde(serialize_with = "json::write_code")]
    pub(super) overall_code: i32,
    #[prost(message, repeated, tag = "2")]
    pub(super) statuses: Vec<Status>,
    #[prost(message, repeated, tag = "3")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) response_headers_to_add: Vec<Entry>,
    #[prost(message, optional, tag = "6")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "json::write_metadata")]
    pub(super) dynamic_metadata: Option<Struct>,
}

#[derive(Clone, Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Status {
    #[prost(int32, tag = "1")]
    #[serde(serialize_with = "json::write_code")]
    pub(super) code: i32,
    #[prost(message, optional, tag = "2")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) current_limit: Option<CurrentLimit>,
    #[prost(uint32, tag = "3")]
    #[serde(skip_serializing_if = "json::is_default")]
    pub(super) limit_remaining: u32,
    #[prost(message, optional, tag = "4")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "json::write_duration")]
    pub(super) duration_until_reset: Option<Duration>,
}

#[derive(Clone, Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CurrentLimit {
    #[prost(uint32, tag = "1")]
    #[serde(skip_serializing_if = "json::is_default")]
    pub(super) requests_per_unit: u32,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "json::write_unit")]
    pub(super) unit: i32,
    #[prost(string, tag = "3")]
    #[serde(skip_serializing_if = "json::is_default")]
    pub(super) name: String,
    #[prost(message, optional, tag = "4")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) unit_multiplier: Option<u32>,
}
