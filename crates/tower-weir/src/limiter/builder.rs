use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    activity::Publisher,
    engine::Engine,
    handle::Limiter,
    lease::Leases,
    maintenance::Maintenance,
    names::Names,
    overrides::Overrides,
    plans::Plans,
    queues::WaitQueues,
    remote::{LocalState, Remote},
    seen_ids::SeenIds,
    slots::{Holdings, Slots},
    tasks::Tasks,
    threshold_watch::ThresholdWatch,
    thresholds::{Announcer, Hook, HookResult, Threshold},
};
use crate::{
    model::{Clock, ConfigError, FailurePolicy, LocalArc, quote},
    observe::Problems,
    store::{
        memory::MemoryStore,
        redis::{Options, RedisConfig, RedisStore},
    },
};

/// With less, a shard of the table could not hold one full sliding log.
const MIN_MEMORY: usize = 8 << 20;

/// The settings of a [`Limiter`]. Finish with [`redis`](Self::redis) or
/// [`in_memory`](Self::in_memory).
///
/// ```
/// # use std::time::Duration;
/// # use tower_weir::{FailurePolicy, Limiter};
/// let limiter = Limiter::builder()
///     .prefix("shop")
///     .timeout(Duration::from_millis(100))
///     .on_failure(FailurePolicy::Closed)
///     .redis("redis://127.0.0.1:6379")?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LimiterBuilder {
    prefix: String,
    timeout: Duration,
    on_failure: FailurePolicy,
    instances: u32,
    queue_capacity: usize,
    max_memory: Option<usize>,
    max_waiters: usize,
    live_overrides: bool,
    /// Whether to keep the activity. By default it is kept with Redis, as nobody could read it from memory.
    activity: Option<bool>,
    on_threshold: Option<Hook>,
    clock: Clock,
}

impl Limiter {
    /// A limiter that shares its counters through Redis, with the default settings.
    ///
    /// # Errors
    ///
    /// If a URL or a certificate is malformed. A Redis that is down is no error.
    pub fn redis(redis: impl Into<RedisConfig>) -> Result<Self, ConfigError> {
        Self::builder().redis(redis)
    }

    /// A limiter that counts in this process, with the default settings.
    pub fn in_memory() -> Self {
        Self::builder().in_memory()
    }

    /// Starts a limiter with other settings than the defaults.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder::default()
    }
}

impl Default for LimiterBuilder {
    fn default() -> Self {
        Self {
            prefix: "rl".to_owned(),
            timeout: Duration::from_millis(250),
            on_failure: FailurePolicy::Local,
            instances: 1,
            queue_capacity: 32_768,
            max_memory: None,
            max_waiters: 10_000,
            live_overrides: true,
            activity: None,
            on_threshold: None,
            clock: Clock::default(),
        }
    }
}

impl LimiterBuilder {
    /// What every Redis key starts with. The default is `rl`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The longest that a request waits for Redis: in the queue, for a connection and for the reply
    /// together. The default is 250 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The policy for limits that have none of their own. The default is [local](FailurePolicy::Local).
    pub fn on_failure(mut self, policy: FailurePolicy) -> Self {
        self.on_failure = policy;
        self
    }

    /// What [`FailurePolicy::Local`] divides each quota by, so that a fleet of this size admits no more in an outage than one
    /// instance would. A client whose requests all come to one instance is then refused early. The default is 1.
    pub fn instances(mut self, instances: u32) -> Self {
        self.instances = instances;
        self
    }

    /// How many requests may wait for one Redis server. More are
    /// [overload](crate::StoreErrorKind::Overloaded). The default is 32,768.
    pub fn queue_capacity(mut self, requests: usize) -> Self {
        self.queue_capacity = requests;
        self
    }

    /// The cap on what this process keeps of keys, in bytes. At the cap, the keys that were seen only once are forgotten
    /// first, and blocks last.
    ///
    /// In memory the default is 64 MiB, about 300,000 keys, and the minimum is 8 MiB. With Redis both are twice that,
    /// because over half is set aside for outages: for each key's last known state, and for the usage that Redis has not
    /// received yet.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = Some(bytes);
        self
    }

    /// How many requests may [wait for their turn](crate::Rule::max_wait) at once. More get 429. The default is
    /// 10,000. Outbound calls are never refused, but count toward it.
    pub fn max_waiters(mut self, requests: usize) -> Self {
        self.max_waiters = requests;
        self
    }

    /// Ignores [live overrides](Limiter::set_override), and never asks for them.
    ///
    /// By default the limiter obeys them, which takes two reads a second while it has traffic. Once there is one, the ACL needs `+hget +hgetall`,
    /// and to set one `+hset +hdel`.
    pub fn without_live_overrides(mut self) -> Self {
        self.live_overrides = false;
        self
    }

    /// Keeps this instance's decisions out of what `weir top` and the console show.
    ///
    /// By default a limiter on Redis publishes its totals, and the keys that it refuses most. That takes one call every 5 s
    /// while it has traffic, and under 10 MB in Redis for all instances together.
    pub fn without_activity(mut self) -> Self {
        self.activity = Some(false);
        self
    }

    /// Keeps the activity even in memory, for a console in the same process.
    #[cfg(feature = "toml")]
    pub(crate) fn with_activity(mut self) -> Self {
        self.activity = Some(true);
        self
    }

    /// Calls `hook` when a key reaches a share of its limit that [`notify_at`](crate::Limit::notify_at) names. Give every
    /// instance the same hook, as any of them may be the one to call it.
    ///
    /// A threshold is judged when a charge is final: after its settlement, when its [`Allowed`](crate::Allowed) is dropped, or
    /// when usage from an outage reaches Redis. The estimates of other requests that are still open count.
    ///
    /// If the hook returns an error, panics or takes over a minute, it is called again after a pause. If its instance
    /// dies, another one calls it within 20 s. The event then has the same [id](Threshold::id).
    ///
    /// ```
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::BoxError> {
    /// let (mails, mut inbox) = tokio::sync::mpsc::unbounded_channel();
    /// let limiter = Limiter::builder().on_threshold(move |event| std::future::ready(mails.send(event))).in_memory();
    /// let tokens = Limit::new("tokens", Quota::per_day(1000)).notify_at([80, 100]);
    ///
    /// limiter.reserve(&tokens, &Key::id("acme"), 1000).await?.settle(850);
    /// assert_eq!(inbox.recv().await.map(|event| event.percent()), Some(80));
    /// # Ok(()) }
    /// ```
    pub fn on_threshold<F>(mut self, hook: impl Fn(Threshold) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: HookResult> + Send + 'static,
    {
        self.on_threshold = Some(Hook::new(hook));
        self
    }

    /// Says whether any limit has thresholds, for a process whose limits can change. Call it after `on_threshold`.
    #[cfg(feature = "toml")]
    pub(crate) fn thresholds_in_use(mut self, is_in_use: Arc<std::sync::atomic::AtomicBool>) -> Self {
        if let Some(hook) = &mut self.on_threshold {
            hook.is_in_use = is_in_use;
        }
        self
    }

    /// The clock to count by: [`Clock::system`], or a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = clock.into();
        self
    }

    /// A limiter that counts in this process.
    pub fn in_memory(self) -> Limiter {
        let problems = Arc::new(Problems::new());
        let bytes = self.max_memory.unwrap_or(64 << 20);
        let memory = self.memory_store(bytes - bytes / 16, &problems);
        let threshold_watch = self.threshold_watch();
        self.build(memory, bytes / 16, None, threshold_watch, problems)
    }

    /// A limiter that shares its counters through Redis.
    ///
    /// # Errors
    ///
    /// If a setting, a URL or a certificate is malformed. A Redis that is down is no error.
    pub fn redis(self, redis: impl Into<RedisConfig>) -> Result<Limiter, ConfigError> {
        self.check()?;
        let problems = Arc::new(Problems::new());
        // The memory is divided in 32 parts: for the memory store, for what an outage needs, and for looked-up plans.
        let part = self.max_memory.unwrap_or(128 << 20).max(2 * MIN_MEMORY) / 32;
        let memory = self.memory_store(11 * part, &problems);
        let threshold_watch = self.threshold_watch();
        let local_state = Arc::new(LocalState::new(
            19 * part,
            memory.clone(),
            threshold_watch.clone(),
            self.on_failure,
            self.clock.clone(),
            problems.clone(),
        ));
        let options = Options::new(
            &self.prefix,
            self.timeout,
            self.queue_capacity,
            self.clock.clone(),
            local_state.clone(),
        );
        let remote = Remote::new(RedisStore::new(&redis.into(), options)?, local_state);
        Ok(self.build(memory, 2 * part, Some(Arc::new(remote)), threshold_watch, problems))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let problem = if !(Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&self.timeout) {
            format!("a timeout of {:?} is out of range; use 1 ms to 1 hour", self.timeout)
        } else if self.prefix.is_empty() || self.prefix.contains(['{', '}']) {
            format!(
                "invalid prefix {}: it must not be empty or hold braces; write \"rl\"",
                quote(&self.prefix)
            )
        } else if self.instances == 0 {
            "the number of instances is 0; use 1 or more".to_owned()
        } else if self.queue_capacity == 0 {
            "the queue capacity is 0; use 1 or more".to_owned()
        } else {
            return Ok(());
        };
        Err(ConfigError::new(problem))
    }

    fn memory_store(&self, bytes: usize, problems: &Arc<Problems>) -> Arc<MemoryStore> {
        Arc::new(MemoryStore::new(bytes.max(MIN_MEMORY), self.clock.clone(), problems))
    }

    fn threshold_watch(&self) -> Arc<ThresholdWatch> {
        Arc::new(ThresholdWatch::new(self.on_threshold.is_some(), &self.clock))
    }

    fn build(
        self,
        memory: Arc<MemoryStore>,
        bytes_for_plans: usize,
        remote: Option<Arc<Remote>>,
        threshold_watch: Arc<ThresholdWatch>,
        problems: Arc<Problems>,
    ) -> Limiter {
        let tasks = Arc::new(Tasks::default());
        let queues = Arc::new(WaitQueues::default());
        let holdings = remote.clone().map(|remote| Arc::new(Holdings::new(remote, tasks.clone())));
        let overrides =
            self.live_overrides.then(|| Arc::new(Overrides::new(remote.clone(), self.clock.clone())));
        let keeps_activity = self.activity.unwrap_or(remote.is_some());
        let activity = keeps_activity
            .then(|| Arc::new(Publisher::new(remote.clone(), self.clock.clone(), problems.clone())));
        let start =
            |(remote, holdings)| Maintenance::start(remote, holdings, overrides.clone(), activity.clone());
        let engine = Engine {
            maintenance: remote.clone().zip(holdings.clone()).map(start),
            slots: Arc::new(Slots { memory: memory.clone(), holdings, queues: queues.clone() }),
            memory,
            leases: remote.clone().map(|remote| Leases::new(remote, tasks.clone())),
            seen_ids: SeenIds::new(&self.clock, &problems),
            announcer: self
                .on_threshold
                .map(|hook| Announcer::start(hook, threshold_watch.clone(), remote.clone())),
            threshold_watch,
            activity,
            tasks,
            overrides,
            queues,
            max_waiters: self.max_waiters,
            problems,
            names: Names::default(),
            last_ping: Mutex::new(None),
            remote,
            on_failure: self.on_failure,
            instances: self.instances.max(1).into(),
            plans: Plans::new(bytes_for_plans.max(MIN_MEMORY / 16), &self.clock),
            clock: self.clock,
        };
        Limiter { engines: Arc::new(LocalArc::for_each_thread(engine)) }
    }
}
