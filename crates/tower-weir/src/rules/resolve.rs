//! Turns one rule and one request into a charge.

use futures_util::future::{OptionFuture, join_all};
use http::request::Parts;

use super::rule::{MissingKey, QuotaSource, Rule};
use crate::{
    extract::{Found, Incoming, LookupResult, MatchedPattern, Refusal},
    model::{Charge, Key, LookupState, Quota},
    observe::metrics,
};

/// Why a request cannot be counted at all. The text says where the key should have been.
#[derive(Clone, Debug)]
pub(crate) enum KeyError {
    Missing(String),
    Conflicting(String),
    NoPeer,
    /// An extractor has rejected it. Only a question about the request ends so.
    Refused(Refusal),
}

/// The results of one rule's async lookups.
#[derive(Default)]
pub(crate) struct LookedUp {
    keys: Vec<LookupResult<Key>>,
    quota: Option<LookupResult<Quota>>,
}

pub(super) fn has_lookups(rule: &Rule) -> bool {
    rule.key.has_lookups() || matches!(rule.quota_source, QuotaSource::Lookup(_))
}

/// Starts all of a rule's lookups, to run side by side.
pub(super) fn start_lookups(rule: &Rule, request: &Parts) -> impl Future<Output = LookedUp> + use<> {
    let keys = join_all(rule.key.start_lookups(request, rule.lookup_timeout));
    let quota = OptionFuture::from(match &rule.quota_source {
        QuotaSource::Lookup(lookup) => Some(lookup.start(request, rule.lookup_timeout)),
        QuotaSource::Own | QuotaSource::Closure(_) => None,
    });
    async {
        let (keys, quota) = tokio::join!(keys, quota);
        LookedUp { keys, quota }
    }
}

pub(super) struct Resolved {
    /// `None` if the rule does not count the request.
    pub(super) charge: Result<Option<Charge>, KeyError>,
    /// The charges for any more keys that the request stands for.
    pub(super) others: Vec<Charge>,
    pub(super) had_key: bool,
    pub(super) refusal: Option<Refusal>,
}

impl Resolved {
    pub(super) fn charges(self) -> Result<impl Iterator<Item = Charge>, KeyError> {
        Ok(self.charge?.into_iter().chain(self.others))
    }
}

/// `pattern` is the rule's path pattern that matched.
#[inline]
pub(super) fn resolve(
    rule: &Rule,
    request: &Incoming<'_>,
    pattern: Option<&dyn MatchedPattern>,
    looked_up: LookedUp,
) -> Resolved {
    let mut found = rule.key.find(request, pattern, &mut looked_up.keys.into_iter());
    let mut others = Vec::new();
    if let Found::Several(_, keys) = &mut found {
        let charge = |key| charge(rule, request, Found::Key(key), looked_up.quota.clone()).ok().flatten();
        others.extend(keys.drain(..).filter_map(charge));
    }
    Resolved {
        had_key: !matches!(found, Found::Missing),
        refusal: if let Found::Refused(refusal) = &found { Some(refusal.clone()) } else { None },
        charge: charge(rule, request, found, looked_up.quota),
        others,
    }
}

#[inline]
fn charge(
    rule: &Rule,
    request: &Incoming<'_>,
    found: Found,
    looked_up_quota: Option<LookupResult<Quota>>,
) -> Result<Option<Charge>, KeyError> {
    let mut lookup = LookupState::Unneeded;
    let key = match (found, rule.missing_key) {
        (Found::Key(key) | Found::Several(key, _), _) => key,
        // Only a 4xx is a guess. Anything else is not the client's doing, and must not use up its address's budget.
        (Found::Refused(refusal), _) if !refusal.status().is_client_error() => return Ok(None),
        (Found::Missing, MissingKey::Ip) | (Found::Refused(_), _) => {
            request.ip_key().ok_or(KeyError::NoPeer)?
        }
        (Found::Missing, MissingKey::Skip) => return Ok(None),
        (Found::Missing, MissingKey::Reject) => return Err(KeyError::Missing(rule.key.to_string())),
        (Found::Conflict, _) => return Err(KeyError::Conflicting(rule.key.to_string())),
        (Found::NoPeer, _) => return Err(KeyError::NoPeer),
        (Found::LookupFailed(error), _) => {
            lookup = LookupState::KeyFailed(error);
            // The local failure policy still needs something to count by.
            request.ip_key().unwrap_or_else(Key::global)
        }
    };
    let chosen = match (&rule.quota_source, looked_up_quota) {
        (QuotaSource::Closure(quota), _) => quota(request.parts),
        (_, Some(Ok(quota))) => {
            if lookup.error().is_none() {
                lookup = LookupState::FoundQuota;
            }
            quota
        }
        (QuotaSource::Lookup(source), Some(Err(error))) if rule.falls_back_on_own_quota => {
            metrics::store_error(&error);
            if source.warning.is_due() {
                tracing::warn!(limit = rule.limit.name(), %error, "a quota lookup failed, so the rule's own quota applies");
            }
            None
        }
        (_, Some(Err(error))) if rule.limit.fixed_quota(&key).is_none() && lookup.error().is_none() => {
            lookup = LookupState::QuotaFailed(error);
            None
        }
        _ => None,
    };
    let cost = rule.cost_fn.as_ref().map_or(rule.cost, |cost| cost(request.parts));
    let charge = Charge::of(rule.limit.for_key(&key, chosen), key).cost(cost);
    Ok(Some(Charge { lookup, ..charge }))
}

/// The same key and cost under what the `rule` gives them now. A lookup is not made again.
pub(super) fn requote(rule: &Rule, charge: &Charge, request: &Parts) -> Charge {
    let chosen = match &rule.quota_source {
        QuotaSource::Own => None,
        QuotaSource::Closure(quota) => quota(request),
        QuotaSource::Lookup(_) => Some(charge.quota()),
    };
    charge.clone().under(rule.limit.for_key(&charge.key, chosen))
}
