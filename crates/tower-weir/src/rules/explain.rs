//! Says which rules apply to a request, for the people who operate them.

use http::{Method, request::Parts};

use super::{
    coverage::Coverage,
    exempt::Exemption,
    modes::{MissingKey, Mode},
    review::not_a_prefix,
    rule::{QuotaSource, Rule},
    select::{Omission, walk},
    set::{Match, Occasion, Routed, RuleSet},
};
use crate::{
    extract::{Found, Incoming, KeyBy, MatchedPattern},
    model::{Scope, quote},
};

pub(super) fn explain(set: &RuleSet, parts: &Parts) -> String {
    let request = Incoming::new(parts, &set.client_ip);
    let mut omissions = vec![None; set.rules.len()];
    let matches = match walk(set, &request, |index, omission| omissions[index] = Some(omission)) {
        Ok(matches) => matches,
        Err(exemption) => return format!("exempt: {}, so no limit applies\n", exempted(exemption)),
    };

    let mut lines = Vec::new();
    for (index, routed) in set.rules.iter().enumerate() {
        let verdict = match matches.iter().find(|found| found.index == index) {
            Some(found) => match ambiguous(set, found, &request) {
                Some(key) => format!(
                    "answers 400: the request has two values for {key}, or one that can be read in two ways"
                ),
                None => matched(set, found, &matches, parts),
            },
            None => format!("does not apply: {}", omitted(routed, omissions[index], &request)),
        };
        lines.push(format!("{}: {verdict}\n", routed.rule.limit.name().escape_debug()));
    }
    if matches.is_empty() {
        lines.push("no limit applies\n".to_owned());
    }
    lines.extend(set.exemptions.networks.iter().map(|network| format!("exempt: clients in {network}\n")));
    if set.exemptions.preflights && parts.method == Method::OPTIONS {
        lines.push("exempt: CORS preflights\n".to_owned());
    }
    lines.concat()
}

fn ambiguous<'a>(set: &'a RuleSet, found: &Match, request: &Incoming<'_>) -> Option<&'a KeyBy> {
    let rule = set.rule(found);
    let conflicts = |key: &&KeyBy| {
        matches!(key.find(request, set.pattern(found), &mut Vec::new().into_iter()), Found::Conflict)
    };
    rule.keys().find(conflicts).filter(|_| rule.mode == Mode::Enforce)
}

fn exempted(exemption: Exemption<'_>) -> String {
    match exemption {
        Exemption::Path(pattern) => format!("the path matches {pattern}"),
        Exemption::Preflight => "it is a CORS preflight".to_owned(),
        Exemption::Client => "the client is in an exempt network".to_owned(),
        Exemption::Predicate => "`exempt_if` accepts it".to_owned(),
    }
}

/// Without an `omission`, the walk never came to the rule, as it does not cover the path.
fn omitted(
    Routed { rule, route, .. }: &Routed,
    omission: Option<Omission>,
    request: &Incoming<'_>,
) -> String {
    match (rule.mode == Mode::Off).then_some(Omission::Off).or(omission) {
        Some(Omission::Off) => "it is off".to_owned(),
        Some(Omission::Method) => "it is for other methods".to_owned(),
        Some(Omission::Extension) => "the extension is exempt".to_owned(),
        Some(Omission::Skipped) => "its `skip_if` accepts the request".to_owned(),
        Some(Omission::Conditions) => {
            let unmet =
                route.conditions.iter().filter(|condition| condition.covers(request) == Coverage::None);
            format!("it needs {}", Vec::from_iter(unmet.map(ToString::to_string)).join(", and "))
        }
        None => {
            let path = request.parts.uri.path();
            let mut prefixes = route.paths.iter().flatten().filter(|pattern| path.starts_with(*pattern));
            let hint = prefixes.find_map(|pattern| not_a_prefix(pattern)).map(|hint| format!(" ({hint})"));
            format!("it is for other paths{}", hint.unwrap_or_default())
        }
    }
}

fn matched(set: &RuleSet, found: &Match, matches: &[Match], request: &Parts) -> String {
    let rule = set.rule(found);
    let skippable = |rule: &Rule| rule.missing_key == MissingKey::Skip && rule.needed().can_be_missing();
    let replacers = matches
        .iter()
        .filter(|other| set.replaced_by(other, Occasion::Question).any(|index| index == found.index));
    let applies = match replacers.map(|other| set.rule(other)).min_by_key(|other| skippable(other)) {
        Some(other) if !skippable(other) => {
            return format!("does not apply: {} replaces it", quote(other.limit.name()));
        }
        Some(other) => format!(
            "applies unless the request has {}, when {} replaces it",
            other.needed(),
            quote(other.limit.name())
        ),
        None if skippable(rule) => format!("applies if the request has {}", rule.needed()),
        None => "applies".to_owned(),
    };
    let why = match set.pattern(found).map(MatchedPattern::text) {
        Some(pattern) if found.coverage == Coverage::EveryReading => format!("the path matches {pattern}"),
        Some(pattern) => format!("one reading of the request matches {pattern}"),
        None => "it covers every path".to_owned(),
    };
    let conditions: String = set.rules[found.index]
        .route
        .conditions
        .iter()
        .map(|condition| format!(", with {condition}"))
        .collect();
    format!("{applies}: {why}{conditions} ({})", summary(set, rule, request))
}

fn summary(set: &RuleSet, rule: &Rule, request: &Parts) -> String {
    let quota = rule.limit.quota();
    let mut facts = vec![format!("{} per {}", quota.bare_rate(), rule.key)];
    if !quota.has_own_algorithm() {
        facts.push(quota.algorithm().to_string());
    }
    if quota.algorithm().is_bucket() {
        facts.push(format!("burst {}", quota.burst()));
    }
    facts.extend(rule.fair.tenant.as_ref().map(|tenant| format!("fair by {tenant}")));
    if matches!(rule.quota_source, QuotaSource::Plan) {
        facts.push("unless the caller's plan has a rate".to_owned());
    }
    if rule.uses_lookup() {
        facts.push(format!("looked up by {}", set.plan_lookup));
    }
    let cost = rule.path_costs.as_ref().map_or(rule.cost, |costs| costs.of(request, rule.cost));
    match &rule.cost_source {
        Some(source) => facts.push(format!("reserves {cost}, settled by {source}")),
        None if cost != 1 => facts.push(format!("cost {cost}")),
        None => {}
    }
    if let thresholds @ [_, ..] = rule.limit.thresholds() {
        let percentages = Vec::from_iter(thresholds.iter().map(|percent| format!("{percent}%")));
        facts.push(format!("notifies at {}", percentages.join(" and ")));
    }
    if let Some(own) =
        set.presentation.as_ref().and_then(|presentation| presentation.by_limit.get(rule.limit.name()))
    {
        facts.push(format!("refuses with {}", own.status.as_u16()));
    }
    if !rule.max_wait.is_zero() {
        facts.push(format!("waits up to {:?}", rule.max_wait));
    }
    if let Some(units) = rule.limit.debt_cap() {
        facts.push(format!("debt up to {units}"));
    }
    if rule.limit.scope() == Scope::Instance {
        facts.push("per instance".to_owned());
    }
    if rule.mode == Mode::Shadow {
        facts.push("in shadow".to_owned());
    }
    facts.join(", ")
}
