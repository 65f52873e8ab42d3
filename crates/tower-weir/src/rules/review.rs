//! What is allowed in a set of rules, and yet probably does not do what its author meant.

use std::collections::HashMap;

use super::{
    condition::Condition,
    key_watch::plain_name,
    rule::{Mode, QuotaSource, Rule},
    set::{Routed, RuleSet},
};
use crate::{
    extract::KNOWN_HEADERS,
    model::{Diagnostic, Level, Place, Quota, quote},
};

pub(super) fn review(set: &RuleSet) -> Vec<Diagnostic> {
    let mut found = set.file_diagnostics.clone();
    let can_deny = |Routed { rule, .. }: &Routed| {
        let has_other_quotas = !rule.overrides.is_empty() || !matches!(rule.quota_source, QuotaSource::Own);
        rule.mode == Mode::Enforce && (has_other_quotas || !rule.limit.quota().is_unlimited())
    };
    if !set.rules.iter().any(can_deny) {
        let cause = if set.rules.is_empty() {
            "there is no limit"
        } else {
            "every limit is off, unlimited or in shadow"
        };
        found.push(Diagnostic::warning(Place::Everything, format!("nothing is limited, because {cause}")));
    }
    for (index, routed) in set.rules.iter().enumerate().filter(|(_, routed)| routed.rule.mode != Mode::Off) {
        review_rule(index, routed, &mut found);
        found.extend(
            chosen_by_client(set, routed)
                .map(|text| Diagnostic::warning(Place::Limit { index, key: "when" }, text)),
        );
    }
    for pattern in set.exemptions.paths.texts() {
        if let Some(text) = foreign_syntax(pattern) {
            found.push(Diagnostic::warning(Place::Section { name: "exempt", key: "paths" }, text));
        }
    }
    review_proxies(set, &mut found);
    found
}

fn review_rule(index: usize, Routed { rule, route, .. }: &Routed, found: &mut Vec<Diagnostic>) {
    let mut add = |level: Level, key: &'static str, text: String| {
        let text = format!("limit {}: {text}", quote(rule.limit.name()));
        found.push(Diagnostic::new(level, Place::Limit { index, key }, text));
    };
    for pattern in route.paths.iter().flatten() {
        if let Some(text) = foreign_syntax(pattern) {
            add(Level::Warning, "paths", text);
        } else if let Some(text) = not_a_prefix(pattern) {
            add(Level::Note, "paths", text);
        }
    }
    for header in rule.key.headers() {
        if KNOWN_HEADERS.contains(&plain_name(header).as_str()) {
            let fix = r#"use key = "ip", and name your proxies in [client_ip] or `ClientIp`"#;
            add(
                Level::Warning,
                "key",
                format!("a client can forge {header}, and each forged value is a new budget; {fix}"),
            );
        } else if header.as_str().starts_with("http_") {
            add(
                Level::Warning,
                "key",
                format!("no client sends {header}; did you mean \"header:{}\"?", plain_name(header)),
            );
        }
    }
    let (quota, cost) = (rule.limit.quota(), rule.cost);
    if quota.is_concurrent() && !rule.counts_every_status() {
        add(
            Level::Warning,
            "count_statuses",
            "a slot is held whatever the status, so `count_statuses` does nothing".to_owned(),
        );
    }
    let is_fixed = rule.cost_fn.is_none() && matches!(rule.quota_source, QuotaSource::Own);
    // A limit of 0 is meant to deny everything.
    if is_fixed && quota.burst() > 0 && !quota.could_fit(cost) {
        let most = quota.burst();
        add(
            Level::Warning,
            "cost",
            format!(
                "a cost of {cost} can never fit, as at most {most} are available at once, so all are denied"
            ),
        );
    }
}

/// The warning for a rule that any client can ask for, in place of a stricter one.
fn chosen_by_client(set: &RuleSet, Routed { rule, route, replaces, .. }: &Routed) -> Option<String> {
    if route.conditions.iter().any(|condition| matches!(condition, Condition::Clients(_))) {
        return None;
    }
    let condition = route
        .conditions
        .iter()
        .find(|condition| matches!(condition, Condition::Header(..) | Condition::Query(..)))?;
    let ours = rule.limit.quota();
    let is_stricter = |other: &&Rule| {
        let theirs = other.limit.quota();
        let rate = |of: Quota, per: Quota| u128::from(of.limit()) * u128::from(per.period_ms());
        rate(theirs, ours) < rate(ours, theirs)
            || theirs.burst() < ours.burst()
            || other.key.to_string() != rule.key.to_string()
    };
    let stricter = replaces.iter().map(|&index| &set.rules[index].rule).find(is_stricter)?;
    Some(format!(
        "limit {}: any client can send {condition}, and so choose this looser limit in place of {}; add `ips` to `when`, \
         or remove `replaces`",
        quote(rule.limit.name()),
        quote(stricter.limit.name())
    ))
}

/// A warning for each limit that keeps its name from the `old` rules to the `new`, but not its counters.
pub(super) fn fresh_starts(old: &RuleSet, new: &RuleSet) -> Vec<Diagnostic> {
    let old: HashMap<&str, &Rule> =
        old.rules.iter().map(|routed| (routed.rule.limit.name(), &routed.rule)).collect();
    let fresh_start = |Routed { rule: new, .. }: &Routed| {
        let old = old.get(new.limit.name())?;
        let (before, after) = (old.limit.quota(), new.limit.quota());
        let change = if before.is_unlimited() || after.is_unlimited() {
            return None;
        } else if before.tag() != after.tag() {
            format!("period or algorithm, from \"{before:#}\" to \"{after:#}\"")
        } else if old.limit.is_per_instance() != new.limit.is_per_instance() {
            "scope".to_owned()
        } else {
            return None;
        };
        let text =
            format!("limit {} has changed its {change}, so every key starts afresh", quote(new.limit.name()));
        Some(Diagnostic::warning(Place::Everything, text))
    };
    new.rules.iter().filter_map(fresh_start).collect()
}

fn review_proxies(set: &RuleSet, found: &mut Vec<Diagnostic>) {
    if set.client_ip.hops() > 0 {
        found.push(Diagnostic::note(
            Place::Section { name: "client_ip", key: "trusted_hops" },
            "hops are safe only if nothing but the proxies can reach this service; any other peer can name its own address",
        ));
    }
    for trusted in set.client_ip.trusted() {
        if trusted.prefix_len() == 0 {
            let text = format!(
                "{trusted} is trusted, so any client can name its own address; trust only your proxies"
            );
            found.push(Diagnostic::warning(
                Place::Section { name: "client_ip", key: "trusted_proxies" },
                text,
            ));
        }
        if let Some(exempt) =
            set.exemptions.networks.iter().find(|net| net.contains(trusted) || trusted.contains(*net))
        {
            let text = format!(
                "{exempt} is exempt and overlaps the trusted proxies, so a request from there with no forwarding header \
                 is exempt; if the proxy ever stops setting that header, every client is exempt"
            );
            found.push(Diagnostic::warning(Place::Section { name: "exempt", key: "ips" }, text));
        }
    }
}

/// Other tools' patterns are legal here, but as plain text, which no request has.
fn foreign_syntax(pattern: &str) -> Option<String> {
    let signs = ["|", ".+", "[", "^", "\\", "<"];
    // A parameter's name may hold anything, as in `{id:[0-9]+}`, and it still matches.
    let outside_names: String =
        pattern.split('{').map(|part| part.split_once('}').map_or(part, |(_, after)| after)).collect();
    let is_foreign = signs.iter().any(|sign| outside_names.contains(sign))
        || pattern.contains("...}")
        || pattern.ends_with('$');
    is_foreign.then(|| {
        format!(
            "{} is not read as a regular expression or another tool's pattern, so it will not match as meant; list \
             each path, or write \"/users/{{id}}\" for one segment and \"/api/{{*rest}}\" for all below /api/",
            quote(pattern)
        )
    })
}

/// In nginx and others, a path that ends in a slash is a prefix.
pub(super) fn not_a_prefix(pattern: &str) -> Option<String> {
    pattern
        .ends_with('/')
        .then(|| format!("{pattern} is that one path alone; for all below it, write {pattern}{{*rest}}"))
}
