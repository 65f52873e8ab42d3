use std::{cmp::Reverse, collections::VecDeque, fmt, time::SystemTime};

use foldhash::HashMap;
use http::{HeaderName, StatusCode, request::Parts};

use crate::limiter::Which;
use crate::{
    limiter::{Begun, Limiter, Related},
    model::{Charge, Diagnostic, Key, Limit, ManualClock, Place, quote},
    observe::metrics::muted,
    rules::{Counting, Outline, Rules},
};

/// Runs the real rules and algorithms on requests that you give it in order of time. It connects to nothing.
///
/// Shadow rules count as enforced. Async lookups and extractors do not run, and no request waits.
pub struct Replay {
    rules: Rules,
    clock: ManualClock,
    limiter: Limiter,
    /// One for each rule.
    tallies: Vec<Tally>,
    /// The headers that the rules read, and that no request has had yet.
    unseen: Vec<HeaderName>,
}

struct Tally {
    counting: Option<Counting>,
    /// Each key's peak, and its requests and denials.
    keys: HashMap<Key, (Peak, u64, u64)>,
}

/// What one limit would have done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LimitReport {
    /// The limit.
    pub limit: Limit,
    /// How many requests it denied.
    pub denied: u64,
    /// Every key that it saw, the most denied first.
    pub keys: Vec<KeyReport>,
    /// Why these figures may be off, for people.
    pub diagnostics: Vec<Diagnostic>,
}

/// What one key asked of one limit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KeyReport {
    /// The key. Under a fair limit it is the tenant, in a tuple after its pool unless that is global.
    pub key: Key,
    /// How many requests it made.
    pub requests: u64,
    /// How many of them this limit denied.
    pub denied: u64,
    /// The most units that it asked for within any one period, admitted or not. With over 64 distinct times in a
    /// period, that period's edge is placed to a 64th.
    pub peak: u64,
}

impl Replay {
    /// Starts with every counter empty.
    pub fn new(rules: impl Into<Rules>) -> Self {
        let rules = rules.into();
        let clock = ManualClock::default();
        if let Some(mistake) = rules.mistake() {
            tracing::error!("the rule is refused: {mistake}");
        }
        // An evicted count would hide denials.
        let limiter =
            muted(|| Limiter::builder().clock(clock.clone()).max_memory(u32::MAX as usize).in_memory());
        let tallies = rules
            .outlines()
            .map(|rule| Tally { counting: rule.counting, keys: HashMap::default() })
            .collect();
        let mut replay = Self { rules, clock, limiter, tallies, unseen: Vec::new() };
        replay.unseen = replay.headers();
        replay
    }

    /// The headers that the rules read, apart from their closures. A request needs no others.
    pub fn headers(&self) -> Vec<HeaderName> {
        self.rules.headers_read()
    }

    /// Decides a `request` that came `at` that time, or with the one before it if that was later. Its `status` is for
    /// the limits that count only some. Says whether it would have been admitted.
    pub fn request(&mut self, at: SystemTime, request: &Parts, status: Option<StatusCode>) -> bool {
        muted(|| self.decide(at, request, status))
    }

    fn decide(&mut self, at: SystemTime, request: &Parts, status: Option<StatusCode>) -> bool {
        self.clock.set(at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().max(self.clock.now()));
        self.unseen.retain(|name| {
            !request.headers.contains_key(name)
                && (name != http::header::HOST || request.uri.host().is_none())
        });
        let mut charges = self.rules.rehearse(request);
        charges.retain(|(_, charge)| !charge.quota().is_concurrent());
        let begun = self
            .limiter
            .attempt(charges.iter().map(|(_, charge)| charge.clone()).collect())
            .decide(Related::default());
        let Begun::Decided(decision) = begun else {
            debug_assert!(false, "memory never has to be waited for");
            return true;
        };

        for (index, charge) in charges {
            let tally = &mut self.tallies[index];
            let period = charge.quota().period_ms();
            let (peak, requests, denials) = tally.keys.entry(whose(&charge)).or_default();
            *requests += 1;
            let is_counted =
                tally.counting.as_ref().zip(status).is_none_or(|(counting, status)| counting.counts(status));
            if is_counted {
                peak.add(self.clock.now().as_millis() as u64, charge.cost, period);
            }
            match &decision {
                Ok(allowed) if !is_counted => allowed.settle(Which::One(charge.limit.name()), 0),
                Ok(_) => {}
                Err(denied) => {
                    *denials +=
                        u64::from(denied.violated().any(|usage| usage.charge.counter == charge.counter))
                }
            }
        }
        decision.is_ok()
    }

    /// A report for each rule that is not off, in order.
    pub fn finish(self) -> Vec<LimitReport> {
        let report = |(rule, tally): (Outline<'_>, Tally)| {
            let key_report = |(key, (peak, requests, denied)): (Key, (Peak, u64, u64))| KeyReport {
                key,
                requests,
                denied,
                peak: peak.highest,
            };
            let mut keys = Vec::from_iter(tally.keys.into_iter().map(key_report));
            keys.sort_unstable_by(|a, b| {
                (Reverse((a.denied, a.peak)), a.key.as_str())
                    .cmp(&(Reverse((b.denied, b.peak)), b.key.as_str()))
            });
            let denied = keys.iter().map(|key| key.denied).sum();
            let diagnostics = notes(&rule, &self.unseen, &self.rules);
            LimitReport { limit: rule.limit.clone(), denied, keys, diagnostics }
        };
        self.rules.outlines().zip(self.tallies).filter(|(rule, _)| !rule.is_off).map(report).collect()
    }
}

fn whose(charge: &Charge) -> Key {
    match &charge.tenant {
        Some(tenant) if charge.key == Key::global() => tenant.key.clone(),
        Some(tenant) => Key::tuple([charge.key.clone(), tenant.key.clone()]),
        None => charge.key.clone(),
    }
}

fn notes(rule: &Outline<'_>, unseen: &[HeaderName], rules: &Rules) -> Vec<Diagnostic> {
    let name = quote(rule.limit.name());
    let about_limit = |note: &str| Diagnostic::note(Place::Everything, format!("limit {name}: {note}"));
    if rule.uses_lookup {
        return vec![about_limit("it needs a lookup, whose answers no log has, so it was left out")];
    }
    let lacking = rule.headers.iter().filter(|name| unseen.contains(name));
    let mut notes = Vec::from_iter(lacking.map(|name| {
        format!("it needs the header {name}, which no request has, so it was judged as if no client sent one")
    }));
    if let Some(name) =
        unseen.iter().find(|name| rules.client_ip().trusts_any() && *name == rules.client_ip().header_name())
    {
        notes.push(format!(
            "no request has the header {name}, so the clients of a trusted proxy were counted as one"
        ));
    }
    if rule.has_slots {
        notes.push(
            "it counts requests in flight, which needs to know when each ended, so those were left out"
                .to_owned(),
        );
    }
    if rule.requires_key {
        notes.push("a request without its key would get 400, and is not among the denials".to_owned());
    }
    if !rule.max_wait.is_zero() {
        notes.push("no request waited for its turn, so it would deny fewer".to_owned());
    }
    if rule.cost_source.is_some() {
        notes.push("no log has a response's true cost, so each request was charged its estimate".to_owned());
    }
    notes.iter().map(|note| about_limit(note)).collect()
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("rules", &self.rules).finish_non_exhaustive()
    }
}

/// With more distinct times than this in a period, neighbours are merged, so that memory does not grow with traffic.
const STEPS: u64 = 64;

/// The most that one key has asked for within any one period.
#[derive(Default)]
pub(super) struct Peak {
    /// The times and units of the last period.
    recent: VecDeque<(u64, u64)>,
    sum: u64,
    pub(super) highest: u64,
}

impl Peak {
    pub(super) fn add(&mut self, at: u64, units: u64, period: u64) {
        while let Some(&(_, old)) = self.recent.front().filter(|(time, _)| time + period <= at) {
            self.sum = self.sum.saturating_sub(old);
            self.recent.pop_front();
        }
        let step = if self.recent.len() as u64 >= STEPS { period / STEPS } else { 0 };
        match self.recent.back_mut() {
            Some((time, known)) if at - *time <= step => *known = known.saturating_add(units),
            _ => self.recent.push_back((at, units)),
        }
        self.sum = self.sum.saturating_add(units);
        self.highest = self.highest.max(self.sum);
    }
}
