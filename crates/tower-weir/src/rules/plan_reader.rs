//! Checks what the seller's service says about a caller against the rules, and makes a plan of it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    api::Rules,
    modes::{MissingKey, Mode},
    rule::{QuotaSource, Rule},
};
use crate::{
    extract::Plan,
    model::{ConfigError, Key, Limit, Quota, charge::check_weight, quote, words},
};

/// Reads plans for one set of rules. It holds no reference to the set, as the set holds the source of its plans.
#[derive(Debug)]
pub struct PlanReader {
    rules: BTreeMap<String, Rule>,
    /// Without one of these ids, some limit could not count the caller.
    required_ids: BTreeSet<String>,
}

impl PlanReader {
    /// A reader for these `rules`.
    pub fn new(rules: &Rules) -> Self {
        let all = || rules.0.rules.iter().map(|routed| &routed.rule);
        let strict =
            all().filter(|rule| rule.mode == Mode::Enforce && rule.missing_key == MissingKey::Reject);
        Self {
            rules: all().map(|rule| (rule.limit.name().to_owned(), rule.clone())).collect(),
            required_ids: strict
                .flat_map(Rule::keys)
                .flat_map(|key| key.plan_ids())
                .map(str::to_owned)
                .collect(),
        }
    }

    /// Makes a plan. A rate for a limit that cannot take one is left out, as the service may be ahead of the rules file.
    pub fn read(
        &self,
        ids: &BTreeMap<String, String>,
        rates: &BTreeMap<String, String>,
        weight: Option<u32>,
    ) -> Result<Plan, ConfigError> {
        if let Some(name) = self.required_ids.iter().find(|name| !ids.contains_key(*name)) {
            return Err(ConfigError::new(format!("`ids` lacks {}, which a limit counts by", quote(name))));
        }
        weight.map(check_weight).transpose()?;
        let mut plan = Plan { weight, ..Plan::default() };
        for (name, id) in ids {
            if id.trim().is_empty() || id.contains(char::is_control) {
                return Err(ConfigError::new(format!(
                    "the id {} is empty, or has a control character",
                    quote(name)
                )));
            }
            plan.ids.insert(name.clone(), (id.clone(), Key::id(id)));
        }
        for (name, rate) in rates {
            if let Ok(rule) = self.taking_rates(name) {
                let quota = quota(rule, rate)
                    .map_err(|error| ConfigError::new(format!("limit {}: {error}", quote(name))))?;
                plan.quotas.insert(name.clone(), quota);
            }
        }
        Ok(plan)
    }

    /// Fails if [`read`](Self::read) leaves out a rate for the limit of this `name`.
    pub fn check_name(&self, name: &str) -> Result<(), ConfigError> {
        self.taking_rates(name).map(drop)
    }

    /// The shared limits under which the `plan` alone gives the caller's key, each with that key.
    pub fn keys_by_id<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = (&'a Limit, Key)> {
        let shared = self.rules.values().filter(|rule| !rule.limit.is_per_instance());
        shared.filter_map(|rule| Some((&rule.limit, rule.key.of_plan(plan)?)))
    }

    /// Whether a plan can give the limit of this `name` another rate.
    pub fn takes_rates(&self, name: &str) -> bool {
        self.rules.get(name).is_some_and(|rule| matches!(rule.quota_source, QuotaSource::Plan))
    }

    /// Whether [`keys_by_id`](Self::keys_by_id) lists the limit of this `name`.
    pub fn is_keyed_by_id(&self, name: &str) -> bool {
        self.rules.get(name).is_some_and(|rule| !rule.limit.is_per_instance() && rule.key.has_only_plan_ids())
    }

    /// The quota that `key` has under the limit of this `name`, if its plan has this `rate`. An empty rate stands for none.
    pub fn quota_of(&self, name: &str, key: &Key, rate: &str) -> Result<Quota, ConfigError> {
        let rule = self.taking_rates(name)?;
        let quota = (!rate.is_empty()).then(|| quota(rule, rate)).transpose()?;
        Ok(rule.limit.for_key(key, quota).quota())
    }

    fn taking_rates(&self, name: &str) -> Result<&Rule, ConfigError> {
        match self.rules.get(name) {
            Some(rule) if self.takes_rates(name) => Ok(rule),
            Some(_) => Err(ConfigError::new(format!("limit {} is not keyed by customer", quote(name)))),
            None => Err(words::unknown("limit", name, self.rules.keys().map(String::as_str))),
        }
    }
}

/// A plan's rate is read as an override's is. It keeps what it does not state, and never takes usage off an invoice.
fn quota(rule: &Rule, rate: &str) -> Result<Quota, ConfigError> {
    let usual = rule.limit.quota();
    let quota = usual.with_rate(rate)?;
    if !quota.is_unlimited() && quota.is_concurrent() != usual.is_concurrent() {
        let fix = "both must count requests in flight, or neither";
        return Err(ConfigError::new(format!("\"{quota}\" cannot take the place of \"{usual}\"; {fix}")));
    }
    if usual.is_billing_period() && !quota.is_billing_period() && !quota.is_unlimited() {
        let fix = r#"write a rate such as "5000/month" or "5000/day in UTC", or "unlimited""#;
        return Err(ConfigError::new(format!(
            "\"{usual}\" is a billing period, and \"{quota}\" is none; {fix}"
        )));
    }
    let quota = quota.metered_as(usual);
    if rule.limit.is_pool() {
        rule.limit.check_pool(quota)?;
    }
    Ok(quota)
}
