//! From a request to the charges that it must pay.

use std::{future::ready, sync::Arc};

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use http::request::Parts;
use smallvec::SmallVec;

use super::{
    method,
    resolve::{self, KeyError, LookedUp, Resolved, resolve},
    rule::Mode,
    set::{Match, Matches, RuleSet},
};
use crate::{
    charge::{Charge, Charges},
    extract::Incoming,
    limit::Limit,
};

#[derive(Default)]
pub(crate) struct Selection {
    /// These are enforced, all or none.
    pub(crate) charges: Charges,
    /// Each shadow rule's limit, and its charge. The request does not wait for a shadow rule's lookups.
    pub(crate) shadows: Vec<(Limit, BoxFuture<'static, Option<Charge>>)>,
}

pub(super) fn matching(set: &RuleSet, parts: &Parts) -> Matches {
    if set.exemptions.cover(&Incoming::new(parts, &set.client_ip)) {
        return Matches::new();
    }
    let overrides = if set.has_methods { method::overrides(parts) } else { Vec::new() };
    let mut matches = set.matches(&parts.method, &overrides, parts.uri.path());
    matches.retain(|found| !set.rule(found).skips(parts));
    matches
}

/// Gives one result for each of the `matches`, or nothing if no enforced rule has a lookup.
pub(super) fn start_lookups(
    set: &RuleSet,
    parts: &Parts,
    matches: &Matches,
) -> Option<impl Future<Output = Vec<LookedUp>> + use<>> {
    let is_awaited =
        |found: &Match| set.rule(found).mode == Mode::Enforce && resolve::has_lookups(set.rule(found));
    if !matches.iter().any(is_awaited) {
        return None;
    }
    let start = |found: &Match| is_awaited(found).then(|| resolve::start_lookups(set.rule(found), parts));
    let all = join_all(matches.iter().map(start).map(OptionFuture::from));
    Some(async { all.await.into_iter().map(Option::unwrap_or_default).collect() })
}

pub(super) fn select(
    set: &Arc<RuleSet>,
    parts: &Parts,
    matches: &Matches,
    looked_up: Vec<LookedUp>,
) -> Result<Selection, KeyError> {
    let request = Incoming::new(parts, &set.client_ip);
    let mut looked_up = looked_up.into_iter();
    let mut resolved = SmallVec::<[_; 1]>::new();
    let mut replaced = SmallVec::<[usize; 4]>::new();
    for found in matches {
        let (rule, looked_up) = (set.rule(found), looked_up.next().unwrap_or_default());
        let is_deferred = rule.mode == Mode::Shadow && resolve::has_lookups(rule);
        let one = (!is_deferred).then(|| resolve(rule, &request, set.pattern(found), looked_up));
        // A rule that skips the request, or whose lookup failed, may count nothing. So it replaces nothing.
        if one.as_ref().is_none_or(|one| matches!(one.charge, Ok(Some(Charge { lookup_error: None, .. })))) {
            replaced.extend(set.replaced_by(found));
        }
        resolved.push((found, one));
    }

    let mut selection = Selection::default();
    for (found, resolved) in resolved.into_iter().filter(|(found, _)| !replaced.contains(&found.index)) {
        let rule = set.rule(found);
        let Some(Resolved { charge, had_key }) = resolved else {
            selection.shadows.push((
                rule.limit.clone(),
                Box::pin(shadow_after_lookups(set.clone(), parts.clone(), *found)),
            ));
            continue;
        };
        set.rules[found.index].key_watch.record(rule, parts, had_key);
        if rule.mode == Mode::Enforce {
            selection.charges.extend(charge?);
        } else {
            // A shadow rule never rejects a request, so one that has no key is simply not counted.
            selection.shadows.push((rule.limit.clone(), Box::pin(ready(charge.ok().flatten()))));
        }
    }
    Ok(selection)
}

async fn shadow_after_lookups(set: Arc<RuleSet>, parts: Parts, found: Match) -> Option<Charge> {
    let rule = set.rule(&found);
    let looked_up = resolve::start_lookups(rule, &parts).await;
    let resolved = resolve(rule, &Incoming::new(&parts, &set.client_ip), set.pattern(&found), looked_up);
    set.rules[found.index].key_watch.record(rule, &parts, resolved.had_key);
    resolved.charge.ok().flatten()
}
