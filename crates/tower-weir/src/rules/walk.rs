//! Chooses the rules that see a request. Traffic, questions about a request, replays and `explain` all go through
//! here, so that they cannot disagree.

use http::request::Parts;

use super::{
    coverage::Coverage,
    exempt::Exemption,
    method,
    modes::Mode,
    set::{Match, Matches, Routed, RuleSet},
};
use crate::extract::Incoming;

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
