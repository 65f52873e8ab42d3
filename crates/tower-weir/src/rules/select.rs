//! From a request to the charges that it must pay.

use std::sync::Arc;

use http::{StatusCode, request::Parts};
use smallvec::SmallVec;

use super::{
    rule::{Fault, Mode, Resolved, Rule},
    set::Set,
};
use crate::{
    charge::{Charge, Charges},
    eventually::Eventually,
    extract::Incoming,
    limit::Limit,
    limiter::{Allowed, Limiter, Related},
};

/// The matched rules that count only some statuses.
#[derive(Default)]
pub(crate) struct Refunds(Vec<Arc<Rule>>);

impl Refunds {
    pub(crate) fn apply(&self, allowed: &Allowed, status: StatusCode) {
        for rule in self.0.iter().filter(|rule| rule.refunds(status)) {
            allowed.settle(Some(rule.limit.name()), 0);
        }
    }
}

/// An enforcing rule that matched.
struct Enforced {
    place: usize,
    replaces: SmallVec<[usize; 2]>,
    resolved: Resolved,
}

/// A shadow rule that matched. Nothing waits for its lookups.
struct Shadowed {
    place: usize,
    limit: Limit,
    limiter: Limiter,
    resolved: Eventually<Resolved>,
}

/// Gives the enforced charges, and sets the shadow rules going on the side.
pub(super) fn select(
    set: &Set,
    parts: &Parts,
    limiter: &Limiter,
) -> (Eventually<Result<(Charges, Related), Fault>>, Refunds) {
    let request = Incoming::new(parts, &set.client_ip);
    let outer = parts.extensions.get::<Allowed>().cloned();
    let (mut shadowed, mut refunds) = (Vec::new(), Refunds::default());
    let matches = if set.exemptions.cover(&request) {
        SmallVec::new()
    } else {
        set.matches(&parts.method, parts.uri.path())
    };

    let enforced = Eventually::all(matches.iter().filter_map(|found| {
        let (place, rule) = (found.place, &set.entries[found.place].rule);
        if rule.may_refund() {
            refunds.0.push(rule.clone());
        }
        let resolved = rule.resolve(&request, found.pattern);
        if rule.mode == Mode::Shadow {
            shadowed.push(Shadowed { place, limit: rule.limit.clone(), limiter: limiter.clone(), resolved });
            return None;
        }
        let replaces = set.replaced_by(found).into();
        Some(resolved.map(move |resolved| Enforced { place, replaces, resolved }))
    }));
    (enforced.map(|enforced| gather(enforced, shadowed, outer)), refunds)
}

fn gather(
    enforced: SmallVec<[Enforced; 1]>,
    shadowed: Vec<Shadowed>,
    outer: Option<Allowed>,
) -> Result<(Charges, Related), Fault> {
    // A rule whose lookup failed may count nothing, so it must not take another's place.
    let replacing = enforced.iter().filter(|rule| matches!(rule.resolved, Resolved::Charge(_, None)));
    let replaced: SmallVec<[usize; 4]> = replacing.flat_map(|rule| rule.replaces.iter().copied()).collect();

    let (mut charges, mut related) = (Charges::new(), Related { shadows: Vec::new(), outer });
    for rule in enforced.into_iter().filter(|rule| !replaced.contains(&rule.place)) {
        charges.extend(charge(rule.resolved)?);
    }
    for rule in shadowed.into_iter().filter(|rule| !replaced.contains(&rule.place)) {
        let alone = async { charge(rule.resolved.get().await).ok().flatten() };
        related.shadows.push(rule.limiter.shadow(rule.limit, alone));
    }
    Ok((charges, related))
}

fn charge(resolved: Resolved) -> Result<Option<Charge>, Fault> {
    match resolved {
        Resolved::Skip => Ok(None),
        Resolved::Charge(charge, lookup_error) => Ok(Some(Charge { lookup_error, ..charge })),
        Resolved::Fault(fault) => Err(fault),
    }
}
