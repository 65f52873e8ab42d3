//! Counts a request's descriptors. Unlike the limits of an HTTP request, each is counted by itself.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tower_weir::{Charge, DecidedBy, Limit, Limiter, Usage, internal};

use super::{
    key::{DescriptorKey, Value},
    messages::{CurrentLimit, Descriptor, Entry, OK, OVER_LIMIT, OwnLimit, Request, Response, Status},
    metadata,
    settings::Settings,
    takeover::Takeover,
    tree::{Rule, own_limit_name},
    unit::Unit,
};

const MAX_DESCRIPTORS: usize = 1000;

pub(super) enum Failure {
    BadRequest(String),
    /// Envoy's `failure_mode_deny` decides what becomes of the request.
    Store,
}

pub(super) struct Decider {
    pub(super) limiter: Limiter,
    /// Only Redis can hold counters from before.
    pub(super) takeover: Option<Takeover>,
}

type Matched<'a> = (Cow<'a, Rule>, DescriptorKey);

/// How one descriptor stands.
struct Counted {
    usage: Option<Usage>,
    is_over: bool,
}

impl Decider {
    /// If Redis has not answered by the `deadline`, the failure policy decides.
    pub(super) async fn decide(
        &self,
        settings: &Settings,
        request: &Request,
        deadline: Option<Instant>,
    ) -> Result<Response, Failure> {
        let matched = find_rules(settings, request).map_err(Failure::BadRequest)?;
        if !settings.domains.trees.contains_key(&request.domain) {
            let known = settings.domains.trees.keys().map(String::as_str);
            internal::unknown_domain(&self.limiter, internal::unknown_word("domain", &request.domain, known));
        }
        let count = async |(descriptor, matched): (&Descriptor, &Option<Matched<'_>>)| {
            let Some((rule, key)) = matched else { return Ok(Counted { usage: None, is_over: false }) };
            let hits = descriptor.hits_addend.unwrap_or(request.hits_addend.max(1).into());
            if let Some(takeover) = &self.takeover {
                within_half_of(deadline, takeover.before(&rule.limit, key)).await;
            }
            let charge = Charge::new(&rule.limit, &key.key).cost(hits);
            let counting = self.count(rule, charge, descriptor.is_negative_hits, deadline);
            match deadline {
                Some(deadline) => internal::with_deadline(deadline, counting).await,
                None => counting.await,
            }
        };
        let counted = join_all(request.descriptors.iter().zip(&matched).map(count)).await;

        let mut response = Response::default();
        let mut passed = Vec::new();
        // For the ordinary descriptors and for those in quota mode, the wait of each that is over.
        let mut waits = Vec::new();
        let mut quota_waits = Vec::new();
        let mut quotas = 0;
        for (matched, counted) in matched.iter().zip(counted) {
            let rule = matched.as_ref().map(|(rule, _)| &**rule);
            let counted = counted?;
            let status = status(rule, &counted);
            // Room in another quota does not help a key that is blocked.
            let is_quota = (settings.is_quota || rule.is_some_and(|rule| rule.is_quota))
                && counted.usage.as_ref().is_none_or(|usage| usage.blocked_for().is_none())
                && (rule.is_none() || counted.usage.is_some());
            quotas += usize::from(is_quota);
            match (status.code, is_quota) {
                (OK, _) => passed.extend(rule.filter(|_| counted.usage.is_some()).map(|rule| &rule.metadata)),
                (_, true) => quota_waits.push(wait(&counted)),
                (_, false) => waits.push(wait(&counted)),
            }
            if let Some(rule) = rule.filter(|rule| counted.is_over && (rule.is_shadow || settings.is_shadow))
            {
                metrics::counter!("weir_envoy_shadow_total", "limit" => rule.limit.name().to_owned())
                    .increment(1);
            }
            response.statuses.push(status);
        }
        // One quota that has room is enough.
        waits.extend(quota_waits.iter().min().filter(|_| quota_waits.len() == quotas));
        let wait = waits.into_iter().max().filter(|_| !settings.is_shadow);
        response.overall_code = if wait.is_some() { OVER_LIMIT } else { OK };
        let retry_after =
            |wait| Entry { key: "retry-after".to_owned(), value: seconds(wait).max(1).to_string().into() };
        response.response_headers_to_add.extend(wait.filter(|wait| *wait != Duration::MAX).map(retry_after));
        response.dynamic_metadata =
            settings.sends_metadata.then(|| metadata::describe(request, passed.into_iter()));
        Ok(response)
    }

    async fn count(
        &self,
        rule: &Rule,
        charge: Charge,
        is_refund: bool,
        deadline: Option<Instant>,
    ) -> Result<Counted, Failure> {
        if is_refund {
            let usage = match within_half_of(deadline, self.limiter.refund([charge.clone()])).await {
                Some(Ok(mut usages)) => usages.pop().filter(|usage| !usage.limit().quota().is_unlimited()),
                // The refund is kept for Redis. Asking for nothing has the failure policy say what to answer meanwhile.
                _ => Box::pin(self.count(rule, charge.cost(0), false, deadline)).await?.usage,
            };
            return Ok(Counted { usage, is_over: false });
        }
        // Only for a long window does the local policy take units that do not fit, and bring them to Redis.
        let keeps_no_debt = |usage: &Usage| {
            self.takeover.is_some()
                && usage.decided_by() == DecidedBy::Local
                && !internal::is_long_window(usage.limit().quota())
        };
        let denied = match self.limiter.check_all([charge.clone()]).await {
            Ok(allowed) if allowed.decided_by() == DecidedBy::FailurePolicy => return Err(Failure::Store),
            Ok(allowed) => {
                let usage = allowed.usages().next().cloned();
                // Without debt, a budget with nothing left counts as overspent.
                let is_spent =
                    |usage: &Usage| keeps_no_debt(usage) && usage.cost() == 0 && usage.remaining() == 0;
                return Ok(Counted { is_over: usage.as_ref().is_some_and(is_spent), usage });
            }
            Err(denied) => denied,
        };
        let usage = denied.usages().next().cloned().ok_or(Failure::Store)?;
        let is_blocked = usage.blocked_for().is_some();
        // A token budget is told the real cost afterwards. If a cost that does not fit were not counted, the budget
        // would never be used up.
        if rule.counts_denied && !is_blocked {
            if !keeps_no_debt(&usage) {
                let recorded = self.limiter.record([charge]);
                // In an outage the units count here only once Redis has failed to take them.
                if usage.decided_by() == DecidedBy::Local {
                    drop(within_half_of(deadline, recorded).await);
                }
            } else if usage.remaining() > 0 {
                drop(self.limiter.check_all([charge.cost(usage.remaining())]).await);
            }
        }
        let quota = usage.limit().quota();
        let is_over = is_blocked
            || internal::is_billing_period(quota)
            || usage.used().saturating_add(usage.cost()) > quota.burst();
        Ok(Counted { usage: Some(usage), is_over })
    }
}

/// Waits for `work` for at most half of the time that is left until the `deadline`. It goes on without being waited for.
async fn within_half_of<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout((deadline - Instant::now()) / 2, work).await.ok(),
        None => Some(work.await),
    }
}

/// Each descriptor's rule and key, less the rules that another replaces.
fn find_rules<'a>(settings: &'a Settings, request: &Request) -> Result<Vec<Option<Matched<'a>>>, String> {
    if request.domain.is_empty() || !(1..=MAX_DESCRIPTORS).contains(&request.descriptors.len()) {
        return Err(format!("a request needs a domain, and from 1 to {MAX_DESCRIPTORS} descriptors"));
    }
    let find = |descriptor: &Descriptor| {
        let Some(domain) = settings.domains.trees.get(&request.domain) else { return Ok(None) };
        let values =
            Vec::from_iter(descriptor.entries.iter().map(|entry| String::from_utf8_lossy(&entry.value)));
        let keys = descriptor.entries.iter().map(|entry| &*entry.key);
        let entries = Vec::from_iter(keys.zip(values.iter().map(|value| Value::Plain(value))));
        if let Some(own) = &descriptor.limit {
            return Ok(Some((
                Cow::Owned(own_rule(settings, &request.domain, own)?),
                domain.own_key(&entries),
            )));
        }
        let found = domain.root.find(&entries);
        if found.is_none() {
            metrics::counter!("weir_envoy_unmatched_total", "domain" => request.domain.clone()).increment(1);
        }
        Ok(found.map(|(rule, key)| (Cow::Borrowed(rule), key)))
    };
    let mut matched = request.descriptors.iter().map(find).collect::<Result<Vec<_>, String>>()?;
    let replaced = Vec::from_iter(matched.iter().flatten().flat_map(|(rule, _)| rule.replaces.clone()));
    for one in &mut matched {
        one.take_if(|(rule, _)| replaced.contains(&rule.name));
    }
    Ok(matched)
}

/// The rule for a descriptor that brings its own limit.
fn own_rule(settings: &Settings, domain: &str, own: &OwnLimit) -> Result<Rule, String> {
    let unit = Unit::numbered(own.unit)
        .ok_or("a descriptor's own limit has no known unit; give one such as MINUTE")?;
    let multiplier = own.unit_multiplier.unwrap_or(1);
    let quota = unit
        .window(own.requests_per_unit, multiplier, settings.has_calendar_months)
        .map_err(|error| error.to_string())?;
    Ok(Rule {
        limit: Limit::new(own_limit_name(domain), quota),
        period: Some((unit, multiplier)),
        name: String::new(),
        replaces: Vec::new(),
        counts_denied: true,
        is_shadow: false,
        is_quota: false,
        metadata: serde_json::Map::new(),
    })
}

fn status(rule: Option<&Rule>, Counted { usage, is_over }: &Counted) -> Status {
    let Some(rule) = rule else { return Status { code: OK, ..Status::default() } };
    let Some(usage) = usage else {
        return Status { code: OK, limit_remaining: u32::MAX, ..Status::default() };
    };
    let quota = usage.limit().quota();
    let small = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
    // A live override may have another period than the file.
    let (unit, multiplier) =
        rule.period.filter(|_| quota.period() == rule.limit.quota().period()).unwrap_or_else(|| {
            let (unit, multiplier) = Unit::of(quota);
            (unit, small(multiplier))
        });
    Status {
        code: if *is_over && !rule.is_shadow { OVER_LIMIT } else { OK },
        current_limit: Some(CurrentLimit {
            requests_per_unit: small(quota.limit()),
            unit: unit.number,
            name: rule.name.clone(),
            unit_multiplier: (multiplier != 1).then_some(multiplier),
        }),
        limit_remaining: if *is_over { 0 } else { small(internal::available(usage)) },
        duration_until_reset: Some(prost_types::Duration {
            seconds: seconds(until_reset(usage)) as i64,
            nanos: 0,
        }),
    }
}

/// The original gives the end of a fixed window also when nothing is used.
fn until_reset(usage: &Usage) -> Duration {
    if !usage.reset().is_zero() {
        return usage.reset();
    }
    let now = SystemTime::now();
    usage
        .limit()
        .quota()
        .window_at(now)
        .and_then(|window| window.end.duration_since(now).ok())
        .unwrap_or_default()
}

/// How long a descriptor that is over has to wait. The most stands for never.
fn wait(counted: &Counted) -> Duration {
    counted.usage.as_ref().and_then(Usage::retry_after).unwrap_or(Duration::MAX)
}

/// Envoy drops the fraction, so this rounds up.
fn seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}
