//! Finds a request's key.

use std::{borrow::Cow, time::Duration};

use futures_util::future::BoxFuture;
use http::{HeaderName, header::AUTHORIZATION, request::Parts};

use super::{
    authorization,
    found::Found,
    host::hosts,
    incoming::Incoming,
    key_by::{KeyBy, Kind},
    lookup::LookupResult,
    named,
    plan::Plan,
    route::{MatchedPattern, Nesting, as_number, has_foreign_digits, matched_path, plain_parameter},
};
use crate::model::Key;

impl KeyBy {
    pub(crate) async fn run_extractors(&self, request: &mut Parts) {
        for kind in self.leaves() {
            if let Kind::Extractor(extractor) = kind {
                extractor.run(request).await;
            }
        }
    }

    /// The type of an extension that the key needs and the request lacks.
    pub(crate) fn missing_extension(&self, request: &Parts) -> Option<&'static str> {
        self.leaves().into_iter().find_map(|kind| match kind {
            Kind::Extension { type_name, key } if key(request).is_none() => Some(*type_name),
            _ => None,
        })
    }

    /// Starts the async lookups, in the order in which [`find`](Self::find) takes their results.
    pub(crate) fn start_lookups(
        &self,
        parts: &Parts,
        timeout: Duration,
    ) -> Vec<BoxFuture<'static, LookupResult<Key>>> {
        match &self.0 {
            Kind::Lookup(lookup) => vec![lookup.start(parts, timeout)],
            Kind::Tuple(all) => all.iter().flat_map(|part| part.start_lookups(parts, timeout)).collect(),
            _ => Vec::new(),
        }
    }

    /// `pattern` is the rule's path pattern that matched.
    pub(crate) fn find(
        &self,
        request: &Incoming<'_>,
        pattern: Option<&dyn MatchedPattern>,
        looked_up: &mut std::vec::IntoIter<LookupResult<Key>>,
    ) -> Found {
        let parts = request.parts;
        let id = |id: &[u8]| Key::id(String::from_utf8_lossy(id));
        let secret = |text: &[u8]| Key::secret(text);
        let owned = |text: String| Some(Cow::Owned(text.into_bytes()));
        match &self.0 {
            Kind::Ip => request.ip_key().map_or(Found::NoPeer, Found::Key),
            Kind::Global => Found::Key(Key::global()),
            Kind::Host => Found::only(hosts(parts).map(owned), id),
            Kind::PathParameter(name) => parameter(parts, pattern, name, id),
            Kind::PathSecret(name) => parameter(parts, pattern, name, secret),
            Kind::Route => {
                pattern.map(MatchedPattern::text).or_else(|| matched_path(parts)).map(Key::route).into()
            }
            Kind::HeaderId(name) => header(parts, name, authorization::unpadded, id),
            Kind::Header(name) => header(parts, name, |line| authorization::header_value(name, line), secret),
            // A line of another scheme has no token, and so conflicts with one that has.
            Kind::Bearer => {
                let lines = parts.headers.get_all(AUTHORIZATION).iter();
                Found::only(lines.map(|line| authorization::bearer(line.as_bytes().trim_ascii())), secret)
            }
            Kind::Query(name) => {
                Found::only(named::query(parts, name).map(|found| owned(found.value.into_owned())), secret)
            }
            // Honest browsers do send two cookies of one name, so that is no reason to refuse them.
            Kind::Cookie(name) => match named::cookie(parts, name) {
                Some(values) => Found::each(values.iter().filter(|value| !value.is_empty()).map(Key::secret)),
                None => Found::Conflict,
            },
            Kind::PlanId(name) => Plan::of(parts).and_then(|plan| plan.key(name)).into(),
            Kind::Extension { key, .. } | Kind::Closure(key) => key(parts).into(),
            Kind::Extractor(extractor) => extractor.find(parts),
            Kind::Lookup(_) => match looked_up.next() {
                Some(Ok(key)) => key.into(),
                Some(Err(error)) => Found::LookupFailed(error),
                None => Found::Missing,
            },
            Kind::Tuple(all) => {
                Found::tuple(all.iter().map(|part| part.find(request, pattern, looked_up)).collect())
            }
        }
    }
}

/// A proxy that sets or strips `X-User-Id` lets `X_User_Id` through, so such a name alone must not choose the key.
#[inline]
fn header<'a>(
    parts: &'a Parts,
    name: &'a HeaderName,
    read: impl Fn(&'a [u8]) -> Option<Cow<'a, [u8]>>,
    key: fn(&[u8]) -> Key,
) -> Found {
    let mut any_plain = false;
    let lines = named::header(&parts.headers, name).inspect(|line| any_plain |= line.is_plain);
    match Found::only(lines.map(|line| read(line.value)), key) {
        Found::Key(_) if !any_plain && !named::has_odd_separator(name) => Found::Conflict,
        found => found,
    }
}

fn parameter(
    parts: &Parts,
    pattern: Option<&dyn MatchedPattern>,
    name: &str,
    key: fn(&[u8]) -> Key,
) -> Found {
    let Some(pattern) = pattern else { return Found::Missing };
    let nesting = Nesting::of(parts);
    let mut paths = [Some(parts.uri.path()), nesting.map(|nesting| nesting.whole_path)];
    if nesting.is_some_and(|nesting| nesting.is_start_of(pattern.text())) {
        paths.reverse();
    }
    let values = paths
        .into_iter()
        .flatten()
        .map(|path| pattern.parameter(name, path))
        .find(|values| !values.is_empty());
    let values = values.unwrap_or_default();
    if values.iter().any(|value| has_foreign_digits(value)) {
        return Found::Conflict;
    }
    let readings =
        values.iter().flat_map(|value| [Some(plain_parameter(value).to_owned()), as_number(value)]);
    Found::each(readings.flatten().map(|value| key(value.as_bytes())))
}
