//! A checked set of rules, and which of them a request matches.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use http::Method;
use smallvec::SmallVec;

use super::{
    advice::Advice,
    coverage::Coverage,
    exempt::Exemptions,
    key_watch::KeyWatch,
    path::{Paths, PatternId},
    presentation::Presentation,
    route::Route,
    rule::{Mode, Rule},
    style::Styles,
};
use crate::{
    extract::{ClientIp, Incoming, MatchedPattern},
    model::{ConfigError, Key, Limit, words},
};

#[derive(Debug, Default)]
pub(super) struct RuleSet {
    pub(super) rules: Vec<Routed>,
    /// The indices of the rules that have no paths.
    pub(super) everywhere: Vec<usize>,
    pub(super) paths: Paths,
    pub(super) exemptions: Exemptions,
    pub(super) client_ip: ClientIp,
    pub(super) styles: Styles,
    pub(super) presentation: Option<Arc<Presentation>>,
    /// Whether any rule is only for some methods.
    pub(super) has_methods: bool,
    /// Whether any rule has an extractor, or a lookup that a request waits for.
    pub(super) has_async_steps: bool,
    /// Whether any rule lets a request wait for its turn.
    pub(super) has_max_wait: bool,
    /// What only the reader of the rules file could see.
    pub(super) advice_from_file: Vec<Advice>,
    pub(super) announced: OnceLock<()>,
}

#[derive(Debug)]
pub(super) struct Routed {
    pub(super) rule: Rule,
    pub(super) route: Route,
    /// The indices of the rules that this one replaces.
    pub(super) replaces: Vec<usize>,
    pub(super) key_watch: KeyWatch,
}

/// A rule whose route matches a request.
#[derive(Clone, Copy)]
pub(crate) struct Match {
    pub(super) index: usize,
    pattern: Option<PatternId>,
    pub(super) coverage: Coverage,
}

pub(crate) type Matches = SmallVec<[Match; 2]>;

impl RuleSet {
    /// The rules whose route matches, in the order that they were added.
    pub(super) fn matches(&self, method: &Method, overrides: &[Cow<'_, str>], path: &str) -> Matches {
        let mut matches = Matches::new();
        let mut add = |index: usize, pattern: Option<PatternId>, of_path: Coverage| {
            let coverage = self.rules[index].route.covers(method, overrides).min(of_path);
            if coverage != Coverage::None {
                matches.push(Match { index, pattern, coverage });
            }
        };
        for &index in &self.everywhere {
            add(index, None, Coverage::EveryReading);
        }
        for hit in self.paths.find(path) {
            let coverage = if hit.in_every_reading { Coverage::EveryReading } else { Coverage::SomeReading };
            add(hit.owner, Some(hit.pattern), coverage);
        }
        matches.sort_unstable_by_key(|found| found.index);
        matches
    }

    /// Whether the rule that was `found` sees the request, given its conditions and whether the request `is_asset`.
    pub(super) fn sees(&self, found: &mut Match, request: &Incoming<'_>, is_asset: bool) -> bool {
        let Routed { rule, route, .. } = &self.rules[found.index];
        for condition in &route.conditions {
            found.coverage = found.coverage.min(condition.covers(request));
        }
        found.coverage != Coverage::None && rule.mode != Mode::Off && (route.paths.is_some() || !is_asset)
    }

    pub(super) fn rule(&self, found: &Match) -> &Rule {
        &self.rules[found.index].rule
    }

    /// The path pattern that matched, if the rule has any.
    pub(super) fn pattern(&self, found: &Match) -> Option<&dyn MatchedPattern> {
        found.pattern.map(|pattern| self.paths.pattern(pattern) as _)
    }

    /// The indices of the rules that `found` leaves out, unless it is skipped. If the upstream might read
    /// the request as another route's, that route's limit must stay.
    pub(super) fn replaced_by(&self, found: &Match) -> impl Iterator<Item = usize> {
        let (rule, replaces) = (self.rule(found), self.replaced_if_enforced(found));
        // A shadow rule changes nothing that is enforced. It does replace other shadow rules, so that
        // together they log what enforcing them would do.
        replaces
            .iter()
            .copied()
            .filter(|&other| rule.mode == Mode::Enforce || self.rules[other].rule.mode == Mode::Shadow)
    }

    pub(super) fn replaced_if_enforced(&self, found: &Match) -> &[usize] {
        if found.coverage == Coverage::EveryReading { &self.rules[found.index].replaces } else { &[] }
    }

    pub(super) fn index_of(&self, name: &str) -> Result<usize, ConfigError> {
        let names = || self.rules.iter().map(|routed| routed.rule.limit.name());
        names().position(|known| known == name).ok_or_else(|| words::unknown("limit", name, names()))
    }

    pub(super) fn counters(&self, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, ConfigError> {
        let rule = &self.rules[self.index_of(name)?].rule;
        let keys = rule.read_keys(values, &self.client_ip)?;
        Ok(keys.into_iter().map(|key| (rule.limit_for(&key, None), key)).collect())
    }
}
