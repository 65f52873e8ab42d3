//! Finds each caller's plan, in the cache or at the seller's service.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, ready},
};
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tower_weir::{
    Key, Limiter, Rules,
    internal::{self, Caller, LogInterval, NoPlan, Plan, PlanReader, PlanSource},
};

use super::{
    answer::Answer,
    cache::{Answers, Known, RETRY_INTERVAL},
    endpoint::Endpoint,
    guesses::Guesses,
    settings::{LookupSettings, Settings},
    stored::PlanWriter,
};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 64 << 10;
/// Each lookup holds a connection to the service.
const MAX_IN_FLIGHT: usize = 256;

type Outcome = Result<Arc<Plan>, NoPlan>;

/// Gives each version of the rules file its source of plans.
pub(crate) struct Lookups {
    writer: Arc<PlanWriter>,
    current: Mutex<Weak<Lookup>>,
}

/// The source of plans for one version of the rules file.
struct Lookup {
    this: Weak<Self>,
    settings: LookupSettings,
    reader: PlanReader,
    version: u64,
    state: Arc<State>,
    writer: Arc<PlanWriter>,
    /// Requests with the same credential share one lookup.
    in_flight: Mutex<HashMap<Key, Shared<BoxFuture<'static, Outcome>>>>,
}

/// What a reload keeps, unless it names another service.
struct State {
    answers: Answers,
    guesses: Guesses,
    connections: Semaphore,
}

impl Lookups {
    pub(crate) fn new(limiter: Limiter) -> Self {
        Self { writer: Arc::new(PlanWriter::new(limiter)), current: Mutex::default() }
    }

    /// Has the `rules` look plans up as the `settings` say. Call it before they see a request.
    pub(crate) fn attach(&self, settings: &Settings, rules: &Rules) {
        let Some(settings) = settings.lookup.clone() else { return };
        let mut current = self.current.lock();
        let previous =
            current.upgrade().filter(|previous| previous.settings.endpoint.url == settings.endpoint.url);
        let (version, state) = match previous {
            Some(previous) => (previous.version + 1, previous.state.clone()),
            None => (0, Arc::new(State::new())),
        };
        let lookup = Arc::new_cyclic(|this| Lookup {
            this: this.clone(),
            settings,
            reader: PlanReader::new(rules),
            version,
            state,
            writer: self.writer.clone(),
            in_flight: Mutex::default(),
        });
        *current = Arc::downgrade(&lookup);
        internal::set_plan_source(rules, lookup);
    }
}

impl State {
    fn new() -> Self {
        Self { answers: Answers::new(), guesses: Guesses::new(), connections: Semaphore::new(MAX_IN_FLIGHT) }
    }
}

impl PlanSource for Lookup {
    fn cached(&self, key: &Key) -> Option<Arc<Plan>> {
        let known = self.known(key)?;
        (known.answered_at.elapsed() < self.settings.cache).then_some(known.plan)
    }

    fn find(&self, caller: Caller) -> BoxFuture<'static, Outcome> {
        let usable_for = self.settings.cache + self.settings.max_stale;
        let stale = self.known(&caller.key).filter(|known| known.answered_at.elapsed() < usable_for);
        let Some(stale) = stale else {
            return match self.state.answers.refusal(&caller.key) {
                Some(refusal) => ready(Err(refusal)).boxed(),
                None => self.join_or_start(caller).boxed(),
            };
        };
        // Once the service has failed, no request waits for it. It is asked again in the background.
        if let Some(failed_at) = stale.failed_at {
            if failed_at.elapsed() >= RETRY_INTERVAL {
                drop(self.join_or_start(caller));
            }
            return ready(Ok(stale.plan)).boxed();
        }
        let or_stale = |outcome: Outcome| match outcome {
            Err(NoPlan::Unavailable) => Ok(stale.plan),
            outcome => outcome,
        };
        self.join_or_start(caller).map(or_stale).boxed()
    }
}

impl Lookup {
    /// The last good answer, with its plan under these rules.
    fn known(&self, key: &Key) -> Option<Known> {
        let known = self.state.answers.known(key)?;
        if known.version == self.version {
            return Some(known);
        }
        let plan = self.read_plan(&known.answer).ok()?;
        let known = Known { plan, version: self.version, ..known };
        self.state.answers.remember(key.clone(), known.clone());
        Some(known)
    }

    /// The lookup is a task of its own, so that it goes on if the client that started it hangs up.
    fn join_or_start(&self, caller: Caller) -> Shared<BoxFuture<'static, Outcome>> {
        let mut in_flight = self.in_flight.lock();
        let lookup = in_flight.entry(caller.key.clone()).or_insert_with(|| {
            let this = self.this.upgrade();
            let task = tokio::spawn(async move {
                let this = this.ok_or(NoPlan::Unavailable)?;
                let outcome = this.ask_if_allowed(&caller).await;
                this.in_flight.lock().remove(&caller.key);
                outcome
            });
            task.map(|result| result.unwrap_or(Err(NoPlan::Unavailable))).boxed().shared()
        });
        lookup.clone()
    }

    async fn ask_if_allowed(&self, caller: &Caller) -> Outcome {
        match self.state.answers.known(&caller.key) {
            Some(_) => self.ask(caller).await,
            None => self.state.guesses.guard(&caller.address, self.ask(caller)).await,
        }
    }

    async fn ask(&self, caller: &Caller) -> Outcome {
        let answer = within_timeout(async {
            let _connection = self.state.connections.acquire().await;
            fetch(&self.settings.endpoint, &caller.credential).await
        });
        let with_plan = |answer: Answer| Ok((self.read_plan(&answer)?, Arc::new(answer)));
        let key = caller.key.clone();
        match answer.await.and_then(|answer| answer.map(with_plan).transpose()) {
            Ok(Some((plan, answer))) => {
                count("ok");
                self.warn_of_unused_rates(&answer);
                self.store_rates(&answer, &plan);
                let answered_at = Instant::now();
                let known =
                    Known { answer, plan: plan.clone(), version: self.version, answered_at, failed_at: None };
                self.state.answers.remember(key, known);
                Ok(plan)
            }
            Ok(None) => {
                count("invalid");
                self.state.answers.remember_invalid(key);
                Err(NoPlan::Invalid)
            }
            Err(cause) => {
                report_failure(&cause, caller);
                self.state.answers.remember_failure(key);
                Err(NoPlan::Unavailable)
            }
        }
    }

    fn read_plan(&self, answer: &Answer) -> Result<Arc<Plan>, String> {
        if let Some(name) = self.settings.header_ids.iter().find(|name| !answer.ids.contains_key(*name)) {
            return Err(format!("`ids` lacks {name:?}, which `upstream_headers` needs"));
        }
        let plan = self.reader.read(&answer.ids, &answer.rates, answer.weight);
        plan.map(Arc::new).map_err(|error| error.to_string())
    }

    fn store_rates(&self, answer: &Answer, plan: &Plan) {
        for (limit, key) in self.reader.keys_by_id(plan) {
            let rate = answer.rates.get(limit.name()).map_or("", String::as_str);
            if let Ok(quota) = self.reader.quota_of(limit.name(), &key, rate) {
                self.writer.store(limit, key, rate, quota);
            }
        }
    }

    fn warn_of_unused_rates(&self, answer: &Answer) {
        static WARNING: LogInterval = LogInterval::of(Duration::from_secs(60));
        let unused = answer.rates.keys().find_map(|name| self.reader.check_name(name).err());
        if let Some(cause) = unused.filter(|_| WARNING.is_due()) {
            tracing::warn!(%cause, "a rate in the lookup's answer is ignored");
        }
    }
}

async fn within_timeout<T>(lookup: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(TIMEOUT, lookup).await.map_err(|_| format!("the service did not answer within {TIMEOUT:?}"))?
}

/// Asks the service once. `None` means that the credential is invalid.
async fn fetch(endpoint: &Endpoint, credential: &str) -> Result<Option<Answer>, String> {
    let response = endpoint.post(&json!({ "key": credential }), HeaderMap::new()).await?;
    let status = response.status();
    if status != StatusCode::OK {
        return Err(format!(
            r#"the service answered {status}; it must answer 200, with {{"valid": false}} for an unknown key"#
        ));
    }
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(|error| format!("the answer is broken, or over 64 KiB: {error}"))?;
    Answer::read(&body.to_bytes())
}

fn count(result: &'static str) {
    metrics::counter!("weir_lookups_total", "result" => result).increment(1);
}

fn report_failure(cause: &str, caller: &Caller) {
    static WARNING: LogInterval = LogInterval::of(Duration::from_secs(1));
    count("failed");
    if WARNING.is_due() {
        // The cause can quote the answer, and the answer can repeat the credential, which the cause may then cut or escape.
        let is_echoed = caller.credential.get(..8).is_some_and(|start| cause.contains(start));
        let cause = if is_echoed {
            "the answer is malformed, and is not shown because it repeats the key"
        } else {
            cause
        };
        tracing::warn!(cause, "a lookup failed, so the key's last plan applies, or else it gets 503");
    }
}

/// Asks the service about a made-up credential, and says what came of it. It returns `None` if the file has no `[lookup]`.
pub(crate) async fn try_service(settings: &Settings) -> Option<Result<&'static str, String>> {
    let endpoint = &settings.lookup.as_ref()?.endpoint;
    let answer = within_timeout(fetch(endpoint, &made_up_credential())).await;
    Some(answer.map(|answer| match answer {
        None => "the service refuses a made-up key",
        Some(_) => "the service answers, and gives even a made-up key a plan",
    }))
}

/// The ids of the customer whose credential this `value` is. It returns `None` unless the service takes the value and refuses a
/// made-up one, as only then is the value known to be a credential.
pub(crate) async fn ids_of_credential(settings: &Settings, value: &str) -> Option<BTreeMap<String, String>> {
    let endpoint = &settings.lookup.as_ref()?.endpoint;
    let answer = within_timeout(fetch(endpoint, value)).await.ok()??;
    let for_made_up = within_timeout(fetch(endpoint, &made_up_credential())).await.ok()?;
    for_made_up.is_none().then_some(answer.ids)
}

fn made_up_credential() -> String {
    format!("weir-check-{:016x}", RandomState::new().hash_one(0))
}
