use std::{sync::Arc, time::Duration};

use http::{
    HeaderName,
    header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN},
    request::Parts,
};
use smallvec::SmallVec;

use super::{
    condition::Condition,
    costs::CostSource,
    explain, method,
    modes::{Counting, MissingKey, Mode},
    resolve::{self, KeyError},
    review,
    select::{self, Selected, Selection},
    set::{Occasion, Routed, RuleSet},
    style::{Presentation, Styles},
};
use crate::{
    extract::{ClientIp, PeerAddr},
    model::{Charge, ConfigError, Diagnostic, FailurePolicy, Limit, Quota},
    observe::metrics,
};

/// A checked set of [`Rule`](crate::Rule)s, with their routes and exemptions. Cheap to clone.
///
/// Every rule that matches a request applies, and they are charged all or none.
///
/// ```
/// # use http::Method;
/// # use tower_weir::{Quota, Route, Rule, Rules};
/// let rules = Rules::builder()
///     .rule(Rule::new("default", Quota::per_minute(100)))
///     .route("/search", Rule::new("search", Quota::per_second(2)))
///     .route(
///         Route::paths(["/files/{*path}"]).methods([Method::GET]).replaces(["default"]),
///         Rule::new("files", Quota::per_minute(1000)),
///     )
///     .exempt_paths(["/healthz"])
///     .build()?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rules(pub(super) Arc<RuleSet>);

/// What one rule needs of a request and of its response.
pub(crate) struct Outline<'a> {
    pub(crate) limit: &'a Limit,
    pub(crate) is_off: bool,
    pub(crate) headers: Vec<HeaderName>,
    pub(crate) counting: Option<Counting>,
    pub(crate) max_wait: Duration,
    /// The longest that a leaky bucket holds a request back.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    pub(crate) delay: Duration,
    pub(crate) requires_key: bool,
    pub(crate) has_slots: bool,
    pub(crate) uses_lookup: bool,
    pub(crate) cost_source: Option<&'a CostSource>,
    /// Its key has the route in it, and only a router can say what that is.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    pub(crate) needs_router: bool,
}

impl Rules {
    /// How these rules find the client's address.
    pub(crate) fn client_ip(&self) -> &ClientIp {
        &self.0.client_ip
    }

    /// Says, a line for each rule, whether it applies to this request and why. The text is for people and may change.
    pub fn explain_request(&self, request: &Parts) -> String {
        let mut request = request.clone();
        request.extensions.get_or_insert(PeerAddr::new(([0; 4], 0).into()));
        self.mistake().map_or_else(|| explain::explain(&self.0, &request), |mistake| format!("{mistake}\n"))
    }

    /// Each rule's limit, in order.
    pub(crate) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.0.rules.iter().map(|routed| &routed.rule.limit)
    }

    pub(crate) fn rule(&self, name: &str) -> Result<&super::Rule, ConfigError> {
        Ok(&self.0.rules[self.0.index_of(name)?].rule)
    }

    pub(crate) fn diagnostics(&self) -> Vec<Diagnostic> {
        review::review(&self.0)
    }

    /// Logs the warnings about the rules, and starts their metrics at zero. Only the first call does anything.
    pub(crate) fn announce(&self) {
        /// Each limit has eight series, and few of those in a huge file ever see a request.
        const MOST_LIMITS_AT_ZERO: usize = 1000;
        self.0.announced.get_or_init(|| {
            match self.mistake() {
                Some(mistake) => tracing::error!("the rule is refused: {mistake}"),
                None => self.diagnostics().iter().for_each(Diagnostic::log),
            }
            let rules = self.0.rules.iter().map(|routed| &routed.rule);
            for rule in rules.filter(|rule| rule.mode != Mode::Off).take(MOST_LIMITS_AT_ZERO) {
                metrics::start_decisions_at_zero(&rule.limit, rule.mode == Mode::Shadow);
                if rule.needed().can_be_missing() {
                    metrics::key_fallbacks(rule.limit.name(), 0);
                }
            }
        });
    }

    /// What is wrong with a lone rule that these were made from.
    pub(crate) fn mistake(&self) -> Option<&ConfigError> {
        self.0.mistake.as_ref()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.rules.is_empty()
    }

    pub(crate) fn outlines(&self) -> impl Iterator<Item = Outline<'_>> {
        self.0.rules.iter().map(|Routed { rule, route, .. }| Outline {
            limit: &rule.limit,
            is_off: rule.mode == Mode::Off,
            headers: rule
                .keys()
                .flat_map(|key| key.all_headers())
                .chain(route.conditions.iter().filter_map(Condition::header))
                .collect(),
            counting: rule.counting(),
            requires_key: rule.missing_key == MissingKey::Reject && rule.needed().can_be_missing(),
            needs_router: rule.keys().any(|key| key.has_route()) && route.paths.is_none(),
            uses_lookup: rule.uses_lookup(),
            cost_source: rule.cost_source.as_ref(),
            max_wait: rule.max_wait,
            delay: rule.quotas().map(|quota| quota.longest_delay(rule.cost)).max().unwrap_or_default(),
            has_slots: rule.quotas().any(|quota| quota.is_concurrent()),
        })
    }

    /// The headers that the rules read, apart from their closures.
    pub(crate) fn headers_read(&self) -> Vec<HeaderName> {
        let client_ip = self.client_ip().trusts_any().then(|| self.client_ip().header_name().clone());
        let mut names = Vec::from_iter(self.outlines().flat_map(|rule| rule.headers).chain(client_ip));
        names.extend(self.0.plan_lookup.credentials.iter().flat_map(|credential| credential.all_headers()));
        names.extend(method::OVERRIDES.iter().filter(|_| self.0.has_methods).cloned());
        names.extend(
            [ORIGIN, ACCESS_CONTROL_REQUEST_METHOD].into_iter().filter(|_| self.0.exemptions.preflights),
        );
        names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        names.dedup();
        names
    }

    /// What the request would pay if shadow rules were enforced, with the index of each charge's rule.
    pub(crate) fn rehearse(&self, request: &Parts) -> SmallVec<[(usize, Charge); 2]> {
        select::rehearse(&self.0, request)
    }

    pub(crate) fn presentation(&self) -> Option<&Arc<Presentation>> {
        self.0.presentation.as_ref()
    }

    /// Warns of each limit whose counts will not carry over from the `old` rules.
    pub(crate) fn warn_of_fresh_starts(&self, old: &Self) {
        review::fresh_starts(&old.0, &self.0).iter().for_each(Diagnostic::log);
    }

    /// A charge for each key that the `old` rules gave more of the same counter, if debt would slow it down now.
    pub(crate) fn lowered_overrides(&self, old: &Self) -> Vec<Charge> {
        let mut charges = Vec::new();
        for old in old.0.rules.iter().map(|routed| &routed.rule) {
            let mut overrides = old.overrides().peekable();
            let Some(new) = overrides.peek().and_then(|_| self.rule(old.limit.name()).ok()) else { continue };
            for (key, was) in overrides {
                let charge = Charge::new(&new.limit, key);
                let quota = charge.quota();
                let is_lowered = quota.tag() == was.tag() && quota.burst() < was.burst();
                if is_lowered && quota.keeps_debt() && charge.check_counter().is_ok() {
                    charges.push(charge);
                }
            }
        }
        charges
    }

    /// The form in which each billing period's keys are stored, by the name of its limit.
    #[cfg(feature = "toml")]
    pub(crate) fn billing_key_forms(&self) -> impl Iterator<Item = (&Limit, String)> {
        let rules = self.0.rules.iter().map(|routed| &routed.rule);
        let billed =
            rules.filter(|rule| rule.limit.quota().is_billing_period() && !rule.limit.is_per_instance());
        billed.filter_map(|rule| Some((&rule.limit, rule.key.stored_form()?)))
    }

    /// Says where the rules get their callers' plans. Only the first call does anything.
    #[cfg(feature = "toml")]
    pub(crate) fn set_plan_source(&self, source: Arc<dyn super::plan_source::PlanSource>) {
        self.0.plan_lookup.source.get_or_init(|| source);
    }

    /// Where the gateway's lookup finds a caller's credential.
    #[cfg(feature = "toml")]
    pub(crate) fn credentials(&self) -> &[crate::KeyBy] {
        &self.0.plan_lookup.credentials
    }

    /// Whether every request that is not exempt needs a valid credential.
    #[cfg(feature = "toml")]
    pub(crate) fn always_needs_plan(&self) -> bool {
        let rules = &self.0.rules;
        let is_strict = |Routed { rule, uses_lookup, .. }: &Routed| {
            *uses_lookup && rule.mode == Mode::Enforce && rule.missing_key == MissingKey::Reject
        };
        rules.iter().enumerate().any(|(index, routed @ Routed { route, .. })| {
            let is_everywhere =
                route.paths.is_none() && route.methods.is_none() && route.conditions.is_empty();
            let mut replacing = rules.iter().filter(|other| other.replaces.contains(&index));
            is_strict(routed) && is_everywhere && replacing.all(is_strict)
        })
    }

    /// Fails if these rules must not replace the `old` ones while they serve.
    pub(crate) fn check_can_replace(&self, old: &Self) -> Result<(), ConfigError> {
        review::check_invoices_stay(&old.0, &self.0)
    }

    /// Whether only [`select`](Self::select) can tell what a request must pay.
    pub(crate) fn has_async_steps(&self) -> bool {
        self.0.has_async_steps
    }

    /// Whether a request may have to wait for its turn.
    pub(crate) fn has_max_wait(&self) -> bool {
        self.0.has_max_wait
    }

    /// What the request must pay, under rules that have no [async steps](Self::has_async_steps).
    #[inline]
    pub(crate) fn select_now(&self, request: &Parts) -> Result<Selected, KeyError> {
        select::select_now(&self.0, request)
    }

    /// What the request must pay. Extractors leave their values in it.
    pub(crate) async fn select(
        &self,
        request: &mut Parts,
        occasion: Occasion,
        default_policy: FailurePolicy,
    ) -> Result<Selection, KeyError> {
        select::select(&self.0, request, occasion, default_policy).await
    }

    /// What the request would pay under the rule of this `name`, whether or not that applies to it.
    pub(crate) fn charge_under(
        &self,
        name: &str,
        mut request: Parts,
    ) -> Result<impl Future<Output = Result<Vec<Charge>, KeyError>>, ConfigError> {
        let index = self.0.index_of(name)?;
        Ok(async move { select::charge_under(&self.0, index, &mut request).await })
    }

    /// A waiting request's `charge` under the quota that these rules give it now.
    pub(crate) fn requote(&self, charge: &Charge, request: &Parts) -> Charge {
        let mut rules = self.0.rules.iter().map(|routed| &routed.rule);
        match rules.find(|rule| rule.mode == Mode::Enforce && rule.limit.name() == charge.limit.name()) {
            Some(rule) => resolve::requote(rule, charge, request),
            None => charge.clone().with_known_quota(Quota::unlimited()),
        }
    }

    pub(crate) fn styles(&self) -> Styles {
        self.0.styles
    }
}
