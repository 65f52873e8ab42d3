//! Refuses the settings that cannot do what they say. What may be meant is left to the `review`.

use super::{
    condition::Condition,
    modes::Mode,
    path::Pattern,
    rule::Rule,
    set::{Routed, RuleSet},
};
use crate::model::{ConfigError, Key, charge::check_weight, quote};

/// A mistake in one rule.
#[cfg_attr(not(feature = "toml"), allow(dead_code))]
pub(crate) struct Mistake {
    /// The index of the rule.
    pub(crate) rule: usize,
    /// The setting that is wrong, as the rules file names it.
    pub(crate) setting: &'static str,
    pub(crate) error: ConfigError,
}

/// A setting, and what is wrong with it.
pub(super) type Problem = (&'static str, String);

pub(super) fn check(set: &RuleSet) -> Result<(), Mistake> {
    let mistake = |rule: usize, (setting, problem): Problem| {
        let name = quote(set.rules[rule].rule.limit.name());
        Mistake { rule, setting, error: ConfigError::new(format!("limit {name}: {problem}")) }
    };
    for (index, routed) in set.rules.iter().enumerate() {
        check_rule(set, routed).map_err(|problem| mistake(index, problem))?;
    }
    for (index, pattern) in set.paths.all() {
        check_path(set, &set.rules[index].rule, pattern).map_err(|problem| mistake(index, problem))?;
    }
    Ok(())
}

fn check_rule(set: &RuleSet, routed: &Routed) -> Result<(), Problem> {
    let Routed { rule, route, .. } = routed;
    for (key, setting) in rule.keys().zip(["key", "fair_by"]) {
        key.check().map_err(|error| (setting, error.to_string()))?;
    }
    check_fair(rule)?;
    if let Some(name) =
        rule.keys().flat_map(|key| key.path_parameters()).next().filter(|_| route.paths.is_none())
    {
        return Err(lacks_parameter(name));
    }
    check_quotas(rule)?;
    for (key, quota) in rule.overrides() {
        if quota.is_concurrent() && rule.limit.quota().is_billing_period() {
            let fix = r#"write a rate such as "5000/month", and give the slots a limit of their own"#;
            return Err((
                "overrides",
                format!("\"{quota}\" would take a key's usage off its invoice; {fix}"),
            ));
        }
        check_override(set, rule, key).map_err(|problem| ("overrides", problem))?;
    }
    let networks = route.conditions.iter().flat_map(|condition| match condition {
        Condition::Clients(networks) if rule.mode != Mode::Off => Some(networks.iter()),
        _ => None,
    });
    match networks.flatten().find(|network| set.exemptions.networks.contains(*network)) {
        Some(network) => {
            Err(("when", format!("{network} is exempt, so it never applies there; remove one of the two")))
        }
        None => Ok(()),
    }
}

fn check_fair(rule: &Rule) -> Result<(), Problem> {
    let mut weights = rule.limit.key_quotas().into_iter().flat_map(|quotas| quotas.weights.iter());
    let Some(tenant) = &rule.fair.tenant else {
        return match weights.next().is_some() || rule.fair.weight_fn.is_some() {
            true => {
                Err(("weights", "weights are for a fair limit; add `fair_by`, or remove them".to_owned()))
            }
            false => Ok(()),
        };
    };
    let by = tenant.to_string();
    if by == "global" || by == rule.key.to_string() && !tenant.is_custom() {
        let fix = r#"let `key` name the pool, such as "global", and `fair_by` who shares it"#;
        return Err(("fair_by", format!("each pool would have only one tenant; {fix}")));
    }
    rule.quotas()
        .try_for_each(|quota| rule.limit.check_pool(quota))
        .map_err(|error| ("fair_by", error.to_string()))?;
    let by_tenant = rule.clone().key(tenant.clone());
    weights.try_for_each(|(key, weight)| {
            check_weight(*weight).map_err(|error| ("weights", error.to_string()))?;
            if !tenant.is_custom() && !by_tenant.can_give(key) {
                return Err(("weights", format!("a weight is for a key of a kind that {by} never gives; the method of `KeyBy` says which it does")));
            }
            Ok(())
        })
}

fn check_quotas(rule: &Rule) -> Result<(), Problem> {
    let limit = &rule.limit;
    let has_a_rate = rule.can_have(|quota| !quota.is_concurrent());
    if !has_a_rate && !rule.counts_every_status() {
        return Err(("count_statuses", "a slot is held whatever the status; remove `count_statuses`".into()));
    }
    if !has_a_rate && limit.debt_cap().is_some() {
        return Err(("max_debt", "requests in flight have no debt; remove `max_debt`".into()));
    }
    if limit.has_slot_timeout() && !rule.can_have(|quota| quota.is_concurrent() || quota.is_unlimited()) {
        let fix = r#"remove it, or write the rate as "3 concurrent""#;
        return Err(("slot_timeout", format!("`slot_timeout` is only for requests in flight; {fix}")));
    }
    // A limit of 0 is meant to deny everything.
    let burst = limit.quota().burst();
    let by_path = rule.path_costs.iter().flat_map(|costs| costs.all()).map(|cost| ("costs", cost));
    let mut costs =
        [("cost", rule.cost)].into_iter().chain(by_path).filter(|_| rule.cost_fn.is_none() && burst > 0);
    if let Some((setting, cost)) = costs.find(|(_, cost)| !rule.can_have(|quota| quota.could_fit(*cost))) {
        let fix = "lower it, raise the rate or the burst, or write a rate of 0 to deny everything";
        return Err((
            setting,
            format!("a cost of {cost} can never fit, as at most {burst} are available at once; {fix}"),
        ));
    }
    Ok(())
}

/// The key is not quoted unless it is an address, as a secret may have been given the wrong kind.
fn check_override(set: &RuleSet, rule: &Rule, key: &Key) -> Result<(), String> {
    let by = &rule.key;
    if by.is_custom() {
        return Ok(());
    }
    if !rule.can_give(key) {
        return Err(format!(
            "an override's key is of a kind that {by} never gives; the method of `KeyBy` says which it does, such as \
             `Key::secret`"
        ));
    }
    if let Some(network) = key.networks().find(|network| set.exemptions.networks.contains(*network)) {
        return Err(format!("{network} is exempt, so its override never applies; remove one of the two"));
    }
    if key.networks().any(|network| !set.client_ip.key(network.network()).networks().eq([network])) {
        return Err(format!(
            "no client has the key {key} under these prefixes; make it with `ClientIp::key`"
        ));
    }
    Ok(())
}

fn check_path(set: &RuleSet, rule: &Rule, pattern: &Pattern) -> Result<(), Problem> {
    if let Some(name) =
        rule.keys().flat_map(|key| key.path_parameters()).find(|name| !pattern.has_parameter(name))
    {
        return Err(lacks_parameter(name));
    }
    match set.exemptions.paths.including(pattern).filter(|_| rule.mode != Mode::Off) {
        Some(exempt) => Err((
            "paths",
            format!(
                "it never applies to {}, as {} is exempt; narrow the exemption, or give those paths an unlimited limit \
                 that `replaces` the others",
                quote(&pattern.text),
                quote(exempt)
            ),
        )),
        None => Ok(()),
    }
}

fn lacks_parameter(name: &str) -> Problem {
    let name = name.escape_debug();
    (
        "key",
        format!("it is keyed by path:{name}, so it needs `paths` or a `Route`, each with {{{name}}} in it"),
    )
}
