//! From a request to the charges that it must pay.

use std::{future::ready, sync::Arc};

use futures_util::future::{BoxFuture, OptionFuture, join_all};
use http::request::Parts;
use smallvec::SmallVec;

use super::{
    resolve::{self, KeyError, LookedUp, resolve},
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
    let mut matches = set.matches(&parts.method, parts.uri.path());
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
    let mut enforced = SmallVec::<[_; 1]>::new();
    let mut replaced = SmallVec::<[usize; 4]>::new();
    for found in matches {
        let (rule, looked_up) = (set.rule(found), looked_up.next().unwrap_or_default());
        if rule.mode != Mode::Enforce {
            continue;
        }
        let charge = resolve(rule, &request, set.pattern(found), looked_up);
        // A rule whose lookup failed may count nothing, so it must not take another's place.
        if matches!(charge, Ok(Some(Charge { lookup_error: None, .. }))) {
            replaced.extend_from_slice(set.replaced_by(found));
        }
        enforced.push((found.index, charge));
    }

    let mut selection = Selection::default();
    for (index, charge) in enforced {
        if !replaced.contains(&index) {
            selection.charges.extend(charge?);
        }
    }
    for found in matches {
        if set.rule(found).mode == Mode::Shadow && !replaced.contains(&found.index) {
            selection.shadows.push((set.rule(found).limit.clone(), shadow_charge(set, &request, *found)));
        }
    }
    Ok(selection)
}

/// A shadow rule never rejects a request, so one that has no key is simply not counted.
fn shadow_charge(
    set: &Arc<RuleSet>,
    request: &Incoming<'_>,
    found: Match,
) -> BoxFuture<'static, Option<Charge>> {
    let rule = set.rule(&found);
    if !resolve::has_lookups(rule) {
        return Box::pin(ready(
            resolve(rule, request, set.pattern(&found), LookedUp::default()).ok().flatten(),
        ));
    }
    let (set, parts) = (set.clone(), request.parts.clone());
    Box::pin(async move {
        let rule = set.rule(&found);
        let looked_up = resolve::start_lookups(rule, &parts).await;
        resolve(rule, &Incoming::new(&parts, &set.client_ip), set.pattern(&found), looked_up).ok().flatten()
    })
}
