//! From a request to the charges that it must pay.

use std::{future::ready, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use http::request::Parts;
use smallvec::SmallVec;

use super::{
    coverage::Coverage,
    exempt::Exemption,
    method,
    modes::{Counting, MissingKey, Mode},
    plan_source::Finding,
    resolve::{self, KeyError, LookedUp, Resolved, resolve},
    set::{Match, Matches, Occasion, Routed, RuleSet},
};
use crate::{
    extract::{Found, Incoming, Plan, Refusal},
    model::{Charge, Charges, FailurePolicy, Limit, LookupState},
};

#[derive(Default)]
pub(crate) struct Selection {
    /// These are enforced, all or none.
    pub(crate) charges: Charges,
    /// Each shadow rule's limit, and its charges. The request does not wait for a shadow rule's lookups.
    pub(crate) shadows: Vec<(Limit, BoxFuture<'static, Charges>)>,
    /// The limits that count only some statuses.
    pub(crate) counting: Vec<Counting>,
    /// How long the request may wait for each charge that lets it, by its index.
    pub(crate) max_waits: Vec<(usize, Duration)>,
    /// If the charges are admitted, the request gets this in place of the inner service's response.
    pub(crate) refusal: Option<Refusal>,
}

/// What came of a request's async lookups, if it had any.
#[derive(Default)]
struct Lookups {
    /// One for each rule that sees the request.
    results: Vec<LookedUp>,
    /// The limiter's policy, which says whether a rule still counts when its lookup has failed.
    default_policy: Option<FailurePolicy>,
}

pub(crate) enum Selected {
    /// The usual case: one enforced charge, and nothing else.
    One(Charge),
    Any(Box<Selection>),
}

/// Selects under rules that have no [async steps](RuleSet::has_async_steps).
#[inline]
pub(super) fn select_now(set: &Arc<RuleSet>, parts: &Parts) -> Result<Selected, KeyError> {
    let request = Incoming::new(parts, &set.client_ip);
    if let Some((routed @ Routed { rule, key_watch, .. }, limit)) = set.plain_rule() {
        let found = rule.key.find(&request, None, &mut Vec::new().into_iter());
        let Found::Key(key) = found else {
            return select_lone(routed, parts, resolve::with_key(rule, &request, found, None));
        };
        key_watch.record(rule, parts, true);
        return Ok(Selected::One(Charge::of(limit.alone(), key).cost(rule.cost)));
    }
    let matches = matching(set, &request);
    if let [found] = &matches[..]
        && let routed @ Routed { rule, .. } = &set.rules[found.index]
        && rule.mode == Mode::Enforce
        && rule.counts_every_status()
        && rule.max_wait.is_zero()
    {
        return select_lone(routed, parts, resolve(rule, &request, set.pattern(found), LookedUp::default()));
    }
    Ok(Selected::Any(Box::new(gather(set, &request, &matches, Lookups::default(), Occasion::Traffic)?)))
}

/// Selects for a request that only this rule sees.
#[inline]
fn select_lone(routed: &Routed, parts: &Parts, resolved: Resolved) -> Result<Selected, KeyError> {
    let Resolved { charge, others, had_key, .. } = resolved;
    routed.key_watch.record(&routed.rule, parts, had_key);
    if !others.is_empty() {
        let charges = charge?.into_iter().chain(others).collect();
        return Ok(Selected::Any(Box::new(Selection { charges, ..Selection::default() })));
    }
    Ok(charge?.map_or_else(|| Selected::Any(Box::default()), Selected::One))
}

/// Runs the extractors, then the lookups side by side, and selects.
pub(super) async fn select(
    set: &Arc<RuleSet>,
    parts: &mut Parts,
    occasion: Occasion,
    default_policy: FailurePolicy,
) -> Result<Selection, KeyError> {
    if set.exemptions.of_target(parts).is_none() {
        for found in routed(set, parts) {
            resolve::run_extractors(set.rule(&found), parts).await;
        }
    }
    let matches = matching(set, &Incoming::new(parts, &set.client_ip));
    if let Some(finding) = start_plan_lookup(set, parts, &matches, occasion)? {
        finding.add_to(parts).await?;
    }
    let start = |found: &Match| {
        let rule = set.rule(found);
        OptionFuture::from((rule.mode == Mode::Enforce).then(|| resolve::start_lookups(rule, parts)))
    };
    let lookups = join_all(matches.iter().map(start));
    let results = lookups.await.into_iter().map(Option::unwrap_or_default).collect();
    let looked_up = Lookups { results, default_policy: Some(default_policy) };
    gather(set, &Incoming::new(parts, &set.client_ip), &matches, looked_up, occasion)
}

/// Starts to find the caller's plan, if an enforced rule that is not replaced counts by it.
fn start_plan_lookup(
    set: &RuleSet,
    parts: &Parts,
    matches: &Matches,
    occasion: Occasion,
) -> Result<Option<Finding>, KeyError> {
    let needs_plan =
        |found: &Match| set.rules[found.index].uses_lookup && set.rule(found).mode == Mode::Enforce;
    let mut needing = Matches::from_iter(matches.iter().copied().filter(needs_plan));
    let request = Incoming::new(parts, &set.client_ip);
    if !needing.is_empty() && matches.iter().any(|found| !set.rules[found.index].replaces.is_empty()) {
        let remaining = resolve_all(set, &request, matches, Lookups::default(), occasion);
        needing = remaining.into_iter().map(|(found, _)| found).filter(needs_plan).collect();
    }
    if needing.is_empty() {
        return Ok(None);
    }
    match set.plan_lookup.start(&request)? {
        None if needing.iter().any(|found| set.rule(found).missing_key == MissingKey::Reject) => {
            Err(set.plan_lookup.missing_credential())
        }
        finding => Ok(finding),
    }
}

/// What the request would pay under one rule, whether or not that applies to it.
pub(super) async fn charge_under(
    set: &RuleSet,
    index: usize,
    parts: &mut Parts,
) -> Result<Vec<Charge>, KeyError> {
    let rule = &set.rules[index].rule;
    resolve::run_extractors(rule, parts).await;
    let looked_up = resolve::start_lookups(rule, parts).await;
    let pattern =
        routed(set, parts).iter().find(|found| found.index == index).and_then(|found| set.pattern(found));
    let resolved = resolve(rule, &Incoming::new(parts, &set.client_ip), pattern, looked_up);
    resolved
        .refusal
        .clone()
        .map_or_else(|| resolved.charges().map(Vec::from_iter), |refusal| Err(KeyError::Refused(refusal)))
}

/// The charges if shadow rules were enforced, each with the index of its rule. A rule that would reject the request
/// for its key is left out.
pub(super) fn rehearse(set: &RuleSet, parts: &Parts) -> SmallVec<[(usize, Charge); 2]> {
    let request = Incoming::new(parts, &set.client_ip);
    let mut matches = matching(set, &request);
    // A log does not say whose a credential was.
    matches.retain(|found| !set.rules[found.index].uses_lookup);
    let resolved = resolve_all(set, &request, &matches, Lookups::default(), Occasion::Replay);
    resolved
        .into_iter()
        .filter_map(|(found, resolved)| {
            Some(resolved?.charges().ok()?.map(move |charge| (found.index, charge)))
        })
        .flatten()
        .collect()
}

#[inline]
fn matching(set: &RuleSet, request: &Incoming<'_>) -> Matches {
    walk(set, request, |_, _| {}).unwrap_or_default()
}

/// Resolves the `matches`, and leaves out those that another replaces. A shadow rule that has lookups stays unresolved,
/// as no request may wait for it.
fn resolve_all(
    set: &RuleSet,
    request: &Incoming<'_>,
    matches: &Matches,
    looked_up: Lookups,
    occasion: Occasion,
) -> SmallVec<[(Match, Option<Resolved>); 1]> {
    // A rule that skips the request or may count nothing replaces nothing. Nor does one whose key could not be looked up,
    // as a client may be able to bring that about.
    let is_counted = |charge: &Charge| match charge.lookup {
        LookupState::QuotaFailed(_) => {
            charge.limit.failure_policy().or(looked_up.default_policy) == Some(FailurePolicy::Local)
        }
        _ => charge.lookup.error().is_none(),
    };
    let mut looked_up = looked_up.results.into_iter();
    let mut resolved = SmallVec::<[_; 1]>::new();
    let mut replaced = SmallVec::<[usize; 4]>::new();
    for found in matches {
        let rule = set.rule(found);
        let looked_up = looked_up.next().unwrap_or_default();
        let is_deferred =
            rule.mode == Mode::Shadow && occasion != Occasion::Replay && resolve::has_lookups(rule);
        let one = (!is_deferred).then(|| resolve(rule, request, set.pattern(found), looked_up));
        if one
            .as_ref()
            .is_none_or(|one| one.charge.as_ref().is_ok_and(|charge| charge.as_ref().is_some_and(is_counted)))
        {
            replaced.extend(set.replaced_by(found, occasion));
        }
        resolved.push((*found, one));
    }
    resolved.retain(|(found, _)| !replaced.contains(&found.index));
    resolved
}

fn gather(
    set: &Arc<RuleSet>,
    request: &Incoming<'_>,
    matches: &Matches,
    looked_up: Lookups,
    occasion: Occasion,
) -> Result<Selection, KeyError> {
    let mut selection = Selection::default();
    for (found, resolved) in resolve_all(set, request, matches, looked_up, occasion) {
        let rule = set.rule(&found);
        selection.counting.extend(rule.counting());
        let Some(mut resolved) = resolved else {
            let charge = shadow_after_lookups(set.clone(), request.parts.clone(), found);
            selection.shadows.push((rule.limit.clone(), Box::pin(charge)));
            continue;
        };
        if occasion == Occasion::Traffic {
            set.rules[found.index].key_watch.record(rule, request.parts, resolved.had_key);
        }
        if rule.mode == Mode::Enforce {
            selection.refusal = selection.refusal.or(resolved.refusal.take());
            for charge in resolved.charges()? {
                if !rule.max_wait.is_zero() {
                    selection.max_waits.push((selection.charges.len(), rule.max_wait));
                }
                selection.charges.push(charge);
            }
        } else {
            // A shadow rule never rejects a request, so one that has no key is simply not counted.
            selection.shadows.push((
                rule.limit.clone(),
                Box::pin(ready(resolved.charges().into_iter().flatten().collect())),
            ));
        }
    }
    Ok(selection)
}

async fn shadow_after_lookups(set: Arc<RuleSet>, mut parts: Parts, found: Match) -> Charges {
    let rule = set.rule(&found);
    if rule.uses_lookup() && Plan::of(&parts).is_none() {
        let Ok(finding) = set.plan_lookup.start(&Incoming::new(&parts, &set.client_ip)) else {
            return Charges::new();
        };
        if let Some(finding) = finding
            && finding.add_to(&mut parts).await.is_err()
        {
            return Charges::new();
        }
    }
    let looked_up = resolve::start_lookups(rule, &parts).await;
    let resolved = resolve(rule, &Incoming::new(&parts, &set.client_ip), set.pattern(&found), looked_up);
    set.rules[found.index].key_watch.record(rule, &parts, resolved.had_key);
    resolved.charges().into_iter().flatten().collect()
}

/// Why a rule does not see a request whose path it covers.
#[derive(Clone, Copy)]
pub(super) enum Omission {
    Off,
    Method,
    Conditions,
    Extension,
    Skipped,
}

/// The rules that see the request, in order. `omit` is told of each that is left out though it covers the path.
#[inline]
pub(super) fn walk<'a>(
    set: &'a RuleSet,
    request: &Incoming<'_>,
    mut omit: impl FnMut(usize, Omission),
) -> Result<Matches, Exemption<'a>> {
    if let Some(exemption) = set.exemptions.find(request) {
        return Err(exemption);
    }
    let is_asset = set.exemptions.cover_extension(request.parts);
    Ok(routed_if(set, request.parts, |found| {
        let omission = match found.coverage {
            Coverage::None => Some(Omission::Method),
            _ => narrow(&set.rules[found.index], found, request, is_asset),
        };
        omission.inspect(|omission| omit(found.index, *omission)).is_none()
    }))
}

/// The first part of the walk, which needs only the method and the path. It tells whose extractors must run before the
/// rest can.
pub(super) fn routed(set: &RuleSet, parts: &Parts) -> Matches {
    routed_if(set, parts, |found| found.coverage != Coverage::None)
}

/// The rules that cover the path and that `keep` wants, once it has seen how far they cover the method.
#[inline]
fn routed_if(set: &RuleSet, parts: &Parts, mut keep: impl FnMut(&mut Match) -> bool) -> Matches {
    let overrides = if set.has_methods { method::overrides(parts) } else { Vec::new() };
    let mut matches = set.covering(parts);
    matches.retain(|found| {
        found.coverage = found.coverage.min(set.rules[found.index].route.covers(&parts.method, &overrides));
        keep(found)
    });
    matches
}

/// Lowers the coverage of `found` to that of its conditions, and says why the rule is left out, if it is.
fn narrow(
    Routed { rule, route, .. }: &Routed,
    found: &mut Match,
    request: &Incoming<'_>,
    is_asset: bool,
) -> Option<Omission> {
    for condition in &route.conditions {
        found.coverage = found.coverage.min(condition.covers(request));
    }
    if rule.mode == Mode::Off {
        Some(Omission::Off)
    } else if found.coverage == Coverage::None {
        Some(Omission::Conditions)
    } else if is_asset && route.paths.is_none() {
        Some(Omission::Extension)
    } else {
        rule.skips(request.parts).then_some(Omission::Skipped)
    }
}
