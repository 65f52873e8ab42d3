//! A checked set of rules.

use std::sync::{Arc, OnceLock};

use http::request::Parts;
use smallvec::SmallVec;

use super::{
    coverage::Coverage,
    exempt::Exemptions,
    key_watch::KeyWatch,
    modes::Mode,
    path::{Paths, PatternId},
    plan_source::PlanLookup,
    route::Route,
    rule::Rule,
    style::{Presentation, Styles},
};
use crate::{
    extract::{ClientIp, MatchedPattern},
    model::{ConfigError, Limit, PerThread, words},
};

#[derive(Debug, Default)]
pub(super) struct RuleSet {
    pub(super) rules: Vec<Routed>,
    /// The indices of the rules that have no paths.
    pub(super) everywhere: Vec<usize>,
    pub(super) paths: Paths,
    pub(super) exemptions: Exemptions,
    pub(super) client_ip: ClientIp,
    pub(super) plan_lookup: PlanLookup,
    pub(super) styles: Styles,
    pub(super) presentation: Option<Arc<Presentation>>,
    /// Whether any rule is only for some methods.
    pub(super) has_methods: bool,
    /// Whether any rule has an extractor, or a lookup that a request waits for.
    pub(super) has_async_steps: bool,
    /// Whether any rule lets a request wait for its turn.
    pub(super) has_max_wait: bool,
    /// The mistake in a lone rule, which had no `build` to report it. The set is then empty.
    pub(super) mistake: Option<ConfigError>,
    /// The limit of the [plain rule](Self::plain_rule), if the set has one. Each thread makes its own copy, so that the
    /// copies do not lie side by side in memory.
    pub(super) plain_limit: PerThread<OnceLock<Option<Limit>>>,
    pub(super) announced: OnceLock<()>,
}

#[derive(Debug)]
pub(super) struct Routed {
    pub(super) rule: Rule,
    pub(super) route: Route,
    /// The indices of the rules that this one replaces.
    pub(super) replaces: Vec<usize>,
    pub(super) key_watch: KeyWatch,
    /// [`Rule::uses_lookup`], which every request asks.
    pub(super) uses_lookup: bool,
}

/// A rule whose route matches a request.
#[derive(Clone, Copy)]
pub(crate) struct Match {
    pub(super) index: usize,
    pattern: Option<PatternId>,
    pub(super) coverage: Coverage,
}

pub(crate) type Matches = SmallVec<[Match; 2]>;

/// Why the rules are applied to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Traffic,
    /// The application asks about it, so a missing key is not counted or warned of.
    Question,
    /// It comes from a log. Shadow rules count as enforced, and nothing is looked up.
    Replay,
}

impl RuleSet {
    /// The one rule that charges every request alike, if that is all there is to the set. It comes with this thread's
    /// copy of its limit, as every request clones that.
    #[inline]
    pub(super) fn plain_rule(&self) -> Option<(&Routed, &Limit)> {
        let [routed @ Routed { rule, route, .. }] = &self.rules[..] else { return None };
        let limit = self.plain_limit.local().get_or_init(|| {
            let is_plain = rule.is_plain()
                && route.paths.is_none()
                && route.methods.is_none()
                && route.conditions.is_empty()
                && self.exemptions.is_empty();
            is_plain.then(|| rule.limit.deep_copy())
        });
        Some((routed, limit.as_ref()?))
    }

    /// The rules that cover the request's path, in the order that they were added.
    pub(super) fn covering(&self, request: &Parts) -> Matches {
        let mut matches = Matches::new();
        for &index in &self.everywhere {
            matches.push(Match { index, pattern: None, coverage: Coverage::EveryReading });
        }
        for hit in self.paths.find(request) {
            let coverage = if hit.in_every_reading { Coverage::EveryReading } else { Coverage::SomeReading };
            matches.push(Match { index: hit.owner, pattern: Some(hit.pattern), coverage });
        }
        matches.sort_unstable_by_key(|found| found.index);
        matches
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
    pub(super) fn replaced_by(&self, found: &Match, occasion: Occasion) -> impl Iterator<Item = usize> {
        let Routed { rule, replaces, .. } = &self.rules[found.index];
        let replaces = if found.coverage == Coverage::EveryReading { &replaces[..] } else { &[] };
        // A shadow rule changes nothing that is enforced. It does replace other shadow rules, so that
        // together they log what enforcing them would do.
        let is_enforced = rule.mode == Mode::Enforce || occasion == Occasion::Replay;
        replaces
            .iter()
            .copied()
            .filter(move |&other| is_enforced || self.rules[other].rule.mode == Mode::Shadow)
    }

    pub(super) fn index_of(&self, name: &str) -> Result<usize, ConfigError> {
        let names = || self.rules.iter().map(|routed| routed.rule.limit.name());
        names().position(|known| known == name).ok_or_else(|| words::unknown("limit", name, names()))
    }
}
