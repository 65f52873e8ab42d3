//! Writes the setup's limits as an application would, for the limiter and for the layer.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::request::Parts;
use tower_weir::{Key, KeyBy, Limit, Mode, Quota, Rule, Rules};

use crate::{
    model::{self, Algorithm, Name},
    schedule::Charge,
    setup::{BOUNDARY, DAY, Period, Setup, THRESHOLDS},
};

/// What a request through the layer carries in its extensions, in place of headers.
#[derive(Clone)]
pub struct Carried {
    pub charges: Arc<[Charge]>,
    /// What the lookup gives for the limit `Plan`, unless it fails.
    pub plan: Option<Quota>,
}

pub fn time(ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(ms)
}

/// The quota of this multiple of a limit's smallest plan.
pub fn quota(setup: &Setup, name: Name, factor: u64) -> Quota {
    let model::Quota { algorithm, limit, period, burst, credits, overage, .. } =
        setup.limits[&name].quota.times(factor);
    let rate = format!("{limit}/{period}ms");
    let text = match algorithm {
        Algorithm::SlidingWindow => rate,
        Algorithm::SlidingLog => format!("{rate} sliding-log"),
        Algorithm::SlidingCounter => format!("{rate} sliding-counter"),
        Algorithm::FixedWindow => format!("{rate} fixed-window"),
        Algorithm::TokenBucket => format!("{rate} token-bucket burst {burst}"),
        Algorithm::LeakyBucket => format!("{rate} leaky-bucket burst {burst}"),
        Algorithm::Slots => format!("{limit} concurrent"),
        Algorithm::Billing => {
            format!("{limit}{} credits {credits} overage {overage}", billing_period(setup, factor))
        }
    };
    text.parse().expect("a valid quota")
}

fn billing_period(setup: &Setup, factor: u64) -> String {
    let between = |start: u64| {
        let [start, end] = [start, start + 20 * DAY].map(|ms| humantime::format_rfc3339(time(ms)));
        format!(" between {start} and {end}")
    };
    match (setup.period, factor) {
        (Period::Day, _) => "/day in UTC".to_owned(),
        (Period::Month, _) | (Period::ByPlan, 1) => "/month".to_owned(),
        (Period::Between, _) => between(BOUNDARY - 20 * DAY),
        (Period::ByPlan, 2) => "/year".to_owned(),
        (Period::ByPlan, _) => between(BOUNDARY),
    }
}

pub fn limit(setup: &Setup, name: Name, factor: u64) -> Limit {
    let own = setup.limits[&name];
    let limit = Limit::new(name.text(), quota(setup, name, factor)).on_failure(own.policy);
    let limit = if name == Name::Plan && setup.notifies { limit.notify_at(THRESHOLDS) } else { limit };
    let limit = match name {
        Name::Leased => limit.leased(),
        Name::Slots => limit.slot_timeout(Duration::from_millis(own.quota.period)),
        Name::PerInstance => Ok(limit.per_instance()),
        _ if own.quota.block > 0 => limit.block_for(Duration::from_millis(own.quota.block)),
        _ => Ok(limit),
    };
    limit.expect("a valid limit")
}

/// Rules with this multiple of each quota. A request meets those for which it carries a charge, and any in shadow.
pub fn rules(setup: &Setup, factor: u64) -> Rules {
    let mut rules = Rules::builder();
    for (&name, own) in &setup.limits {
        let rule = Rule::from(limit(setup, name, if name == Name::Plan { 1 } else { factor }));
        if name == Name::Shadow {
            rules = rules.rule(rule.key(KeyBy::from_fn(|_| Some(Key::id(0)))).mode(Mode::Shadow));
            continue;
        }
        let charge = move |request: &Parts| {
            carried(request).charges.iter().find(|charge| charge.counter.name == name).copied()
        };
        let mut rule = rule
            .skip_if(move |request| charge(request).is_none())
            .key(KeyBy::from_fn(move |request| Some(Key::id(charge(request)?.counter.key))))
            .cost_fn(move |request| charge(request).map_or(0, |charge| charge.cost));
        if name != Name::Slots && own.quota.algorithm != Algorithm::LeakyBucket {
            rule = rule.count_statuses_if(|status| status.is_success());
        }
        if own.is_fair {
            let tenant = move |request: &Parts| charge(request)?.tenant;
            rule = rule
                .fair_by(KeyBy::from_fn(move |request| Some(Key::id(tenant(request)?.id))))
                .weight_fn(move |request| tenant(request).map_or(1, |tenant| tenant.weight));
        }
        if let Some(max_wait) = own.max_wait {
            rule = rule.max_wait(Duration::from_millis(max_wait));
        }
        if name == Name::Plan {
            rule = rule.quota_async_fn(|request| {
                std::future::ready(carried(request).plan.map(Some).ok_or("no answer"))
            });
        }
        rules = rules.rule(rule);
    }
    rules.build().expect("valid rules")
}

fn carried(request: &Parts) -> &Carried {
    request.extensions.get().expect("a request of the simulator's")
}
