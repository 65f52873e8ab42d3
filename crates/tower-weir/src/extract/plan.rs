//! A caller's plan, as the seller's service has given it to the gateway, and the credential by which it is looked up.

use std::{collections::BTreeMap, sync::Arc};

use http::{header::AUTHORIZATION, request::Parts};

use super::{
    authorization,
    key_by::{KeyBy, Kind},
    named,
};
use crate::model::{Key, Quota};

/// Who a caller is, and what they have bought. Once it has been looked up, the request's extensions have it in an `Arc`.
#[derive(Debug, Default)]
pub struct Plan {
    /// Each id as the service wrote it, and as a key.
    pub(crate) ids: BTreeMap<String, (String, Key)>,
    /// By the name of the limit.
    pub(crate) quotas: BTreeMap<String, Quota>,
    pub(crate) weight: Option<u32>,
}

impl Plan {
    /// The plan of a request's caller, if that has been looked up.
    pub fn of(request: &Parts) -> Option<&Self> {
        request.extensions.get::<Arc<Self>>().map(Arc::as_ref)
    }

    /// The id of this `name`, such as `org`.
    pub fn id(&self, name: &str) -> Option<&str> {
        self.ids.get(name).map(|(text, _)| text.as_str())
    }

    pub(super) fn key(&self, name: &str) -> Option<Key> {
        self.ids.get(name).map(|(_, key)| key.clone())
    }
}

/// Why a request has no plan, and is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPlan {
    /// The service does not know the credential.
    Invalid,
    /// The client's address has sent too many credentials that were invalid.
    TooManyGuesses,
    /// The service has failed, and no earlier answer is recent enough.
    Unavailable,
}

impl KeyBy {
    /// One of the ids in the caller's plan.
    pub(crate) fn plan_id(name: &str) -> Self {
        Self(Kind::PlanId(name.to_owned()))
    }

    /// The names of the ids that the key takes from a plan.
    pub(crate) fn plan_ids(&self) -> impl Iterator<Item = &str> {
        self.leaves().into_iter().filter_map(|kind| match kind {
            Kind::PlanId(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The key that every request under this `plan` has, if nothing else goes into it.
    pub(crate) fn of_plan(&self, plan: &Plan) -> Option<Key> {
        match &self.0 {
            Kind::PlanId(name) => plan.key(name),
            Kind::Tuple(parts) => {
                let keys: Option<Vec<Key>> = parts.iter().map(|part| part.of_plan(plan)).collect();
                keys.map(Key::tuple)
            }
            _ => None,
        }
    }

    /// Whether the key is one value that the client sends, so that a plan can be looked up by it.
    pub(crate) fn is_credential(&self) -> bool {
        matches!(
            self.0,
            Kind::Bearer | Kind::Header(_) | Kind::HeaderId(_) | Kind::Query(_) | Kind::Cookie(_)
        )
    }

    /// The text from which [`find`](Self::find) has made a credential's key.
    pub(crate) fn credential(&self, request: &Parts) -> Option<String> {
        let line = |name| Some(named::header(&request.headers, name).next()?.value);
        let bytes = match &self.0 {
            Kind::Bearer => authorization::bearer(line(&AUTHORIZATION)?)?,
            Kind::Header(name) => authorization::header_value(name, line(name)?)?,
            Kind::HeaderId(name) => authorization::unpadded(line(name)?)?,
            Kind::Query(name) => return Some(named::query(request, name).next()?.value.into_owned()),
            Kind::Cookie(name) => {
                named::cookie(request, name)?.into_iter().find(|value| !value.is_empty())?.into()
            }
            _ => return None,
        };
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Takes the credential out of the request, in every spelling in which it could have been found.
    #[cfg(feature = "toml")]
    pub(crate) fn remove_credential(&self, request: &mut Parts) {
        for name in self.all_headers() {
            let spellings = request.headers.keys().filter(|sent| named::is_same_header(sent, &name));
            for spelling in Vec::from_iter(spellings.cloned()) {
                request.headers.remove(spelling);
            }
        }
        if let Kind::Query(name) = &self.0
            && let Some(uri) = without_parameter(&request.uri, name)
        {
            request.uri = uri;
        }
    }
}

#[cfg(feature = "toml")]
fn without_parameter(uri: &http::Uri, name: &str) -> Option<http::Uri> {
    let others = uri.query()?.split('&').filter(|pair| named::in_pair(pair, name).next().is_none());
    let query = Vec::from_iter(others).join("&");
    let separator = if query.is_empty() { "" } else { "?" };
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("{}{separator}{query}", uri.path()).parse().ok()?);
    http::Uri::from_parts(parts).ok()
}
