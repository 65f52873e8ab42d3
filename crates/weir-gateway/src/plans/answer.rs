//! What the seller's service says about a credential.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

/// The service's word on a credential that it knows.
pub(super) struct Answer {
    pub(super) ids: BTreeMap<String, String>,
    pub(super) rates: BTreeMap<String, String>,
    pub(super) weight: Option<u32>,
}

#[derive(Deserialize)]
struct Fields {
    valid: Option<bool>,
    ids: Option<Map<String, Value>>,
    rates: Option<BTreeMap<String, Option<String>>>,
    weight: Option<u32>,
}

impl Answer {
    /// Returns `None` if the service says that the credential is invalid. A field that is `null` counts as absent.
    pub(super) fn read(body: &[u8]) -> Result<Option<Self>, String> {
        // A struct can also be read from a list, so the object is read first.
        let object: Map<String, Value> =
            serde_json::from_slice(body).map_err(|error| format!("the answer is no JSON object: {error}"))?;
        let fields =
            Fields::deserialize(object).map_err(|error| format!("the answer is malformed: {error}"))?;
        if fields.valid == Some(false) {
            return Ok(None);
        }
        let mut ids = BTreeMap::new();
        for (name, id) in fields.ids.ok_or(r#"the answer has neither `ids` nor "valid": false"#)? {
            match id {
                Value::String(id) => ids.insert(name, id),
                Value::Number(id) if !id.is_f64() => ids.insert(name, id.to_string()),
                Value::Null => continue,
                _ => return Err(format!("the id {name:?} is neither text nor a whole number")),
            };
        }
        let rates =
            fields.rates.unwrap_or_default().into_iter().filter_map(|(name, rate)| Some((name, rate?)));
        Ok(Some(Self { ids, rates: rates.collect(), weight: fields.weight }))
    }

    /// About how many bytes of memory the answer and its plan take.
    pub(super) fn size(&self) -> u64 {
        let entries = self.ids.iter().chain(&self.rates);
        2048 + entries.map(|(name, text)| 256 + 2 * (name.len() + text.len()) as u64).sum::<u64>()
    }
}
