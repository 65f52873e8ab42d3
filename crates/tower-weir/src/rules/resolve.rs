//! Turns one rule and one request into a charge.

use futures_util::future::{OptionFuture, join_all};
use http::request::Parts;

use super::{
    modes::MissingKey,
    rule::{QuotaSource, Rule},
};
use crate::{
    extract::{Found, Incoming, KeyBy, LookupResult, MatchedPattern, NoPlan, Refusal},
    model::{Charge, Key, LookupState, Quota},
    observe::metrics,
};

/// Why a request cannot be counted at all. The text says where the key should have been.
#[derive(Clone, Debug)]
pub(crate) enum KeyError {
    Missing(String),
    Conflicting(String),
    NoPeer,
    /// The request has nothing to look its plan up by.
    NoCredential(String),
    NoPlan(NoPlan),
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
    rule.keys().any(KeyBy::has_lookups)
        || rule.uses_lookup()
        || matches!(rule.quota_source, QuotaSource::Lookup(_))
}

pub(super) async fn run_extractors(rule: &Rule, request: &mut Parts) {
    rule.key.run_extractors(request).await;
    if let Some(tenant) = &rule.fair.tenant {
        tenant.run_extractors(request).await;
    }
}

/// Starts all of a rule's lookups, to run side by side.
pub(super) fn start_lookups(rule: &Rule, request: &Parts) -> impl Future<Output = LookedUp> + use<> {
    let keys = join_all(rule.keys().flat_map(|key| key.start_lookups(request, rule.lookup_timeout)));
    let quota = OptionFuture::from(match &rule.quota_source {
        QuotaSource::Lookup(lookup) => Some(lookup.start(request, rule.lookup_timeout)),
        QuotaSource::Own | QuotaSource::Closure(_) | QuotaSource::Plan => None,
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
    let mut keys = looked_up.keys.into_iter();
    let resolved = with_key(rule, request, rule.key.find(request, pattern, &mut keys), looked_up.quota);
    match &rule.fair.tenant {
        Some(by) => for_tenant(resolved, rule, by, request, by.find(request, pattern, &mut keys)),
        None => resolved,
    }
}

/// Makes the charges for the key that was `found`.
#[inline]
pub(super) fn with_key(
    rule: &Rule,
    request: &Incoming<'_>,
    mut found: Found,
    looked_up_quota: Option<LookupResult<Quota>>,
) -> Resolved {
    let mut others = Vec::new();
    if let Found::Several(_, keys) = &mut found {
        let charge = |key| charge(rule, request, Found::Key(key), looked_up_quota.clone()).ok().flatten();
        others.extend(keys.drain(..).filter_map(charge));
    }
    let had_key = !matches!(found, Found::Missing);
    let refusal = found.refusal();
    Resolved { had_key, refusal, charge: charge(rule, request, found, looked_up_quota), others }
}

/// Makes the charges fair to the tenant that was `found`.
fn for_tenant(pool: Resolved, rule: &Rule, by: &KeyBy, request: &Incoming<'_>, found: Found) -> Resolved {
    let had_key = pool.had_key && !matches!(found, Found::Missing);
    let refusal = pool.refusal.or(found.refusal());
    let mut lookup = LookupState::Unneeded;
    let tenant = match identify(rule, by, request, found, &mut lookup) {
        Ok(Some(tenant)) => tenant,
        other => {
            return Resolved {
                had_key,
                refusal,
                charge: pool.charge.and(other.map(|_| None)),
                others: Vec::new(),
            };
        }
    };
    let weight = rule.weight_of(&tenant, request.parts);
    let fair = |mut charge: Charge| {
        if let Some(error) = lookup.error().filter(|_| !charge.lookup.has_failed()) {
            charge.lookup = LookupState::TenantFailed(error.clone());
        }
        charge.fair_to(&tenant, weight)
    };
    Resolved {
        had_key,
        refusal,
        charge: pool.charge.map(|charge| charge.map(fair)),
        others: pool.others.into_iter().map(fair).collect(),
    }
}

/// The key to count by, after what was `found`. It is `None` if the rule does not count the request.
#[inline]
fn identify(
    rule: &Rule,
    by: &KeyBy,
    request: &Incoming<'_>,
    found: Found,
    lookup: &mut LookupState,
) -> Result<Option<Key>, KeyError> {
    Ok(Some(match (found, rule.missing_key) {
        (Found::Key(key) | Found::Several(key, _), _) => key,
        // Only a 4xx is a guess. Anything else is not the client's doing, and must not use up its address's budget.
        (Found::Refused(refusal), _) if !refusal.status().is_client_error() => return Ok(None),
        (Found::Missing, MissingKey::Ip) | (Found::Refused(_), _) => {
            request.ip_key().ok_or(KeyError::NoPeer)?
        }
        (Found::Missing, MissingKey::Skip) => return Ok(None),
        (Found::Missing, MissingKey::Reject) => return Err(KeyError::Missing(by.to_string())),
        (Found::Conflict, _) => return Err(KeyError::Conflicting(by.to_string())),
        (Found::NoPeer, _) => return Err(KeyError::NoPeer),
        (Found::LookupFailed(error), _) => {
            *lookup = LookupState::KeyFailed(error);
            // The local failure policy still needs something to count by.
            request.ip_key().unwrap_or_else(Key::global)
        }
    }))
}

#[inline]
fn charge(
    rule: &Rule,
    request: &Incoming<'_>,
    found: Found,
    looked_up_quota: Option<LookupResult<Quota>>,
) -> Result<Option<Charge>, KeyError> {
    let mut lookup = LookupState::Unneeded;
    let Some(key) = identify(rule, &rule.key, request, found, &mut lookup)? else { return Ok(None) };
    let chosen = match (&rule.quota_source, looked_up_quota) {
        (QuotaSource::Closure(quota), _) => quota(request.parts),
        (QuotaSource::Plan, _) => rule.planned_quota(request.parts),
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
    let cost = rule.cost_of(request.parts);
    let charge = Charge::of(rule.limit.for_key(&key, chosen), key).cost(cost);
    Ok(Some(Charge { lookup, ..charge }))
}

/// The same key and cost under what the `rule` gives them now. A lookup is not made again.
pub(super) fn requote(rule: &Rule, charge: &Charge, request: &Parts) -> Charge {
    let chosen = match &rule.quota_source {
        QuotaSource::Own => None,
        QuotaSource::Closure(quota) => quota(request),
        QuotaSource::Lookup(_) => Some(charge.quota()),
        QuotaSource::Plan => rule.planned_quota(request),
    };
    let tenant = charge.tenant.as_ref().filter(|_| rule.fair.tenant.is_some());
    let plain = Charge { tenant: None, ..charge.clone() }.under(rule.limit.for_key(&charge.key, chosen));
    match tenant {
        Some(tenant) => plain.fair_to(&tenant.key, rule.weight_of(&tenant.key, request)),
        None => plain,
    }
}
