//! What is allowed in a set of rules, and yet probably does not do what its author meant.

use std::collections::HashMap;

use ipnet::IpNet;

use super::{
    condition::Condition,
    modes::Mode,
    path::Pattern,
    rule::Rule,
    set::{Routed, RuleSet},
};
use crate::{
    extract::{KNOWN_HEADERS, named::plain_header},
    model::{ConfigError, Diagnostic, Level, Place, Quota, quote},
};

pub(super) fn review(set: &RuleSet) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    let can_deny = |Routed { rule, .. }: &Routed| {
        rule.mode == Mode::Enforce && rule.can_have(|quota| !quota.is_unlimited())
    };
    let is_all_exempt =
        Pattern::parse("/{*rest}").is_ok_and(|all| set.exemptions.paths.including(&all).is_some());
    let cause = if set.rules.is_empty() {
        Some("there is no limit")
    } else if !set.rules.iter().any(can_deny) {
        Some("every limit is off, unlimited or in shadow")
    } else if is_all_exempt {
        Some("every path below / is exempt")
    } else {
        let is_all = |network: IpNet| network.prefix_len() == 0;
        set.exemptions.networks.iter().any(is_all).then_some("every address is exempt")
    };
    found.extend(
        cause.map(|cause| {
            Diagnostic::warning(Place::Everything, format!("nothing is limited, because {cause}"))
        }),
    );
    for (index, routed) in set.rules.iter().enumerate().filter(|(_, routed)| routed.rule.mode != Mode::Off) {
        review_rule(set, index, routed, &mut found);
    }
    review_proxies(set, &mut found);
    found
}

fn review_rule(set: &RuleSet, index: usize, routed: &Routed, found: &mut Vec<Diagnostic>) {
    let Routed { rule, route, replaces, .. } = routed;
    let mut add = |level: Level, key: &'static str, text: String| {
        let text = format!("limit {}: {text}", quote(rule.limit.name()));
        found.push(Diagnostic::new(level, Place::Limit { index, key }, text));
    };
    for text in route.paths.iter().flatten().filter_map(|pattern| not_a_prefix(pattern)) {
        add(Level::Note, "paths", text);
    }
    for header in
        rule.keys().flat_map(|key| key.headers()).filter(|name| KNOWN_HEADERS.contains(&&*plain_header(name)))
    {
        let fix = r#"use key = "ip", and name your proxies in [client_ip] or `ClientIp`"#;
        let text = format!("a client can forge {header}, and each forged value is a new budget; {fix}");
        add(Level::Warning, "key", text);
    }
    for condition in &route.conditions {
        if matches!(condition, Condition::Header(_, glob) | Condition::Query(_, glob) if glob.may_be_a_regex())
        {
            add(
                Level::Warning,
                "when",
                format!("{condition} needs a dot before its end; for any text, write `*` alone"),
            );
        }
    }
    for condition in route
        .conditions
        .iter()
        .filter(|condition| matches!(condition, Condition::Query(_, glob) if glob.is_encoded()))
    {
        add(
            Level::Warning,
            "when",
            format!("{condition} is compared with the decoded value; write it decoded"),
        );
    }
    // It may be meant, as OData has paths such as `/$metadata`.
    for pattern in route.paths.iter().flatten().filter(|pattern| pattern.contains("/$")) {
        add(
            Level::Warning,
            "paths",
            format!("the `$` in {} is plain text; write a parameter as {{id}}", quote(pattern)),
        );
    }
    if let Some(text) = chosen_by_client(set, routed) {
        add(Level::Warning, "when", text);
    }
    let is_everywhere = route.paths.is_none() && route.methods.is_none() && route.conditions.is_empty();
    if let Some(&other) =
        replaces.first().filter(|_| is_everywhere && rule.mode == Mode::Enforce && !rule.can_skip())
    {
        let other = quote(set.rules[other].rule.limit.name());
        add(
            Level::Warning,
            "replaces",
            format!("it is for every request, so {other} never applies; give it `paths`"),
        );
    }
    if rule.counted_statuses.as_ref().is_some_and(|statuses| statuses.is_empty()) {
        add(
            Level::Warning,
            "count_statuses",
            "it counts no status, so every response is refunded".to_owned(),
        );
    }
    if rule.cost == 0 && rule.cost_fn.is_none() && rule.path_costs.is_none() && rule.cost_source.is_none() {
        add(Level::Note, "cost", "with a cost of 0, it counts only what a handler settles".to_owned());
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
    // The value may be a secret that only some clients have, so it stays out of the log.
    let name = match condition {
        Condition::Query(name, _) => format!("the query parameter {}", name.escape_debug()),
        other => format!("the header {}", other.header()?),
    };
    Some(format!(
        "any client can send {name}, and so choose this looser limit in place of {}; add `ips` to `when`, or remove \
         `replaces`",
        quote(stricter.limit.name())
    ))
}

/// A warning for each limit that keeps its name from the `old` rules to the `new`, but not its counters.
pub(super) fn fresh_starts(old: &RuleSet, new: &RuleSet) -> Vec<Diagnostic> {
    let old: HashMap<&str, &Rule> =
        old.rules.iter().map(|routed| (routed.rule.limit.name(), &routed.rule)).collect();
    let fresh_start = |Routed { rule: new, .. }: &Routed| {
        let old = old.get(new.limit.name())?;
        let before = old.limit.quota();
        let after = new.limit.quota();
        let change = if before.is_unlimited() || after.is_unlimited() {
            return None;
        } else if before.tag() != after.tag() {
            format!("period or algorithm, from \"{before}\" to \"{after}\"")
        } else if old.limit.is_per_instance() != new.limit.is_per_instance() {
            "scope".to_owned()
        } else if has_other_keys(old, new) {
            format!("key, from {} to {}", old.key, new.key)
        } else {
            return None;
        };
        let text =
            format!("limit {} has changed its {change}, so every key starts afresh", quote(new.limit.name()));
        Some(Diagnostic::warning(Place::Everything, text))
    };
    new.rules.iter().filter_map(fresh_start).collect()
}

/// Fails if the `new` rules would refill a billing period and its credits, and take its usage off the invoices.
pub(super) fn check_invoices_stay(old: &RuleSet, new: &RuleSet) -> Result<(), ConfigError> {
    for Routed { rule: old, .. } in old.rules.iter().filter(|old| old.rule.limit.quota().is_billing_period())
    {
        let is_changed = |new: &&Rule| new.limit.name() == old.limit.name() && has_other_keys(old, new);
        if let Some(new) = new.rules.iter().map(|routed| &routed.rule).find(is_changed) {
            return Err(ConfigError::new(format!(
                "limit {} is a billing period, and changing its key from {} to {} would refill every customer's quota and \
                 credits; put the key back, or rename the limit to start afresh",
                quote(old.limit.name()),
                old.key,
                new.key
            )));
        }
    }
    Ok(())
}

fn has_other_keys(old: &Rule, new: &Rule) -> bool {
    old.key.stored_form().zip(new.key.stored_form()).is_some_and(|(old, new)| old != new)
}

fn review_proxies(set: &RuleSet, found: &mut Vec<Diagnostic>) {
    if set.client_ip.hops() > 0 {
        found.push(Diagnostic::note(
            Place::Section { name: "client_ip", key: "trusted_hops" },
            "hops are safe only if nothing but the proxies can reach this service; any other peer can name its own address",
        ));
    }
    if let Some(trusted) = set.client_ip.trusted().find(|trusted| trusted.prefix_len() == 0) {
        let text =
            format!("{trusted} is trusted, so any client can name its own address; trust only your proxies");
        found.push(Diagnostic::warning(Place::Section { name: "client_ip", key: "trusted_proxies" }, text));
    }
    if let Some(exempt) =
        set.client_ip.trusted().find_map(|trusted| set.exemptions.networks.overlapping(trusted))
    {
        let text = format!(
            "{exempt} is exempt and overlaps the trusted proxies, so a request from there with no forwarding header \
             is exempt; if the proxy ever stops setting that header, every client is exempt"
        );
        found.push(Diagnostic::warning(Place::Section { name: "exempt", key: "ips" }, text));
    }
}

/// In nginx and others, a path that ends in a slash is a prefix.
pub(super) fn not_a_prefix(pattern: &str) -> Option<String> {
    pattern
        .ends_with('/')
        .then(|| format!("{pattern} is that one path alone; for all below it, write {pattern}{{*rest}}"))
}
