//! Sends each job to the server that holds its keys.

#[cfg(feature = "cluster")]
use std::sync::OnceLock;
use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, Either, FutureExt};
use redis::{Cmd, FromRedisValue};
use tokio::{runtime::Handle, time::Instant};

#[cfg(feature = "cluster")]
use super::topology::Cluster;
#[cfg(feature = "sentinel")]
use super::topology::Sentinel;
use super::{
    connect::{Connector, Endpoint, Location, RedisConfig},
    driver::{Caller, Job, Server, ServerHealth, probe},
    failure::Failure,
    options::Options,
    primary::Primary,
};
use crate::{
    model::{ConfigError, Diagnostic, Key, StoreError, StoreErrorKind},
    observe::LogInterval,
    store::{Answer, Operation, Parts},
};

const MAX_REDIRECTIONS: usize = 8;

pub(crate) struct RedisStore {
    topology: Topology,
    /// The endpoint for the servers that hold the counters, and then the seeds. A pool has none.
    #[cfg_attr(not(any(feature = "cluster", feature = "toml")), allow(dead_code))]
    endpoints: Vec<Endpoint>,
    /// Set once a single server has turned out to be a node of a Cluster.
    #[cfg(feature = "cluster")]
    found_cluster: OnceLock<Arc<Cluster>>,
    cluster_error: LogInterval,
    pub(super) options: Arc<Options>,
}

enum Topology {
    Single(Arc<Server>),
    #[cfg(feature = "cluster")]
    Cluster(Arc<Cluster>),
    #[cfg(feature = "sentinel")]
    Sentinel(Arc<Sentinel>),
}

impl RedisStore {
    pub(crate) fn new(config: &RedisConfig, options: Options) -> Result<Self, ConfigError> {
        let logins = config.logins()?;
        let options = Arc::new(options);
        logins.warnings.iter().for_each(Diagnostic::log);
        if config.sharded {
            options.set_sharded();
        }
        let endpoints = Vec::from_iter(logins.data.into_iter().chain(logins.seeds).map(Endpoint::new));
        let single = |connector| Topology::Single(Arc::new(Server::new(connector, options.clone())));
        let topology = match &config.location {
            Location::Url(_) => single(Connector::Own(endpoints[0].clone())),
            Location::Pool(pool) => single(Connector::Lent(pool.clone())),
            #[cfg(feature = "cluster")]
            Location::Cluster(_) => {
                Topology::Cluster(Cluster::new(&endpoints[0], &endpoints[1..], options.clone()))
            }
            #[cfg(feature = "sentinel")]
            Location::Sentinel { master, .. } => {
                Topology::Sentinel(Sentinel::new(master, &endpoints[0], &endpoints[1..], options.clone()))
            }
        };
        Ok(Self {
            topology,
            endpoints,
            #[cfg(feature = "cluster")]
            found_cluster: OnceLock::new(),
            cluster_error: LogInterval::new(),
            options,
        })
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.options.timeout
    }

    /// The deadline of a request that starts now.
    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.options.timeout
    }

    /// A runtime for work that starts on a plain thread.
    pub(crate) fn runtime(&self) -> Option<Handle> {
        self.options.runtime()
    }

    pub(crate) fn driver_starts(&self) -> u64 {
        self.options.driver_starts()
    }

    /// Whether charges can share a script only if they have the same key.
    pub(crate) fn is_sharded(&self) -> bool {
        self.options.is_sharded()
    }

    /// Runs `operation` on the parts, atomically. It is in the queue by the first poll.
    pub(crate) fn run(
        &self,
        operation: Operation,
        parts: Parts,
        deadline: Instant,
        caller: Caller,
    ) -> impl Future<Output = Result<Answer, Failure>> {
        let job = Job::new(operation, parts, deadline, caller, &self.options.clock);
        // The other topologies are boxed, so that a single server does not pay for the size of their futures.
        let running: Either<_, BoxFuture<'_, _>> = match &self.topology {
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => Either::Right(Box::pin(cluster.run(job))),
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinel) => {
                Either::Right(Box::pin(sentinel.run(job).map(|result| self.unless_redirected(result))))
            }
            Topology::Single(server) => {
                #[cfg(feature = "cluster")]
                if let Some(cluster) = self.found_cluster.get() {
                    return Either::Right(Box::pin(cluster.run(job)) as _);
                }
                Either::Left(server.run(job).map(|result| self.unless_redirected(result)))
            }
        };
        running
    }

    /// Does the same, and once more if the store has just found out that it is a Cluster.
    pub(crate) async fn run_following_cluster(
        &self,
        operation: Operation,
        parts: impl Fn() -> Parts,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        match self.run(operation, parts(), deadline, caller).await {
            Err(Failure::Rerouted) => self.run(operation, parts(), deadline, caller).await,
            result => result,
        }
    }

    fn unless_redirected(&self, result: Result<Answer, Failure>) -> Result<Answer, Failure> {
        match result {
            Err(Failure::Moved(_) | Failure::Ask(_)) => Err(self.met_a_cluster()),
            other => other,
        }
    }

    /// Follows the Cluster from now on, if that is possible.
    fn met_a_cluster(&self) -> Failure {
        #[cfg(feature = "cluster")]
        if let (Topology::Single(_), [endpoint]) = (&self.topology, &self.endpoints[..]) {
            self.found_cluster.get_or_init(|| {
                tracing::info!(server = %endpoint, "this Redis is a node of a Cluster; following the Cluster");
                Cluster::new(endpoint, &self.endpoints, self.options.clone())
            });
            return Failure::Rerouted;
        }
        let problem = "this Redis is part of a Cluster; enable tower-weir's `cluster` feature, and give its URLs to \
                       `RedisConfig::cluster`, or as `cluster = [...]` in [store]";
        if self.cluster_error.is_due() {
            tracing::error!("{problem}");
        }
        Failure::NotRun(StoreError::new(StoreErrorKind::Server, problem))
    }

    /// Writes on every primary.
    pub(crate) async fn ping(&self) -> Result<(), Failure> {
        let deadline = self.deadline();
        let write = |key: Key| {
            let parts = move || probe::parts(key.clone());
            self.run_following_cluster(Operation::Charge, parts, deadline, Caller::Background)
        };
        // The first write finds the servers, if they are not known yet.
        write(Key::global()).await?;
        #[cfg(feature = "cluster")]
        if let Some(cluster) = self.cluster() {
            futures_util::future::try_join_all(cluster.key_on_each_primary()?.into_iter().map(write)).await?;
        }
        Ok(())
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.options.prefix
    }

    /// Sends a command other than the script, on a name in the Cluster slot of `key`. It must be safe to send twice.
    #[cfg_attr(not(feature = "cluster"), allow(unused_assignments, unused_variables))]
    pub(crate) async fn query<T: FromRedisValue>(&self, key: &Key, command: &Cmd) -> Result<T, StoreError> {
        let Primary(mut server) = self.primary_for(key).await?;
        let mut is_asking = false;
        for _ in 0..MAX_REDIRECTIONS {
            let address;
            (address, is_asking) = match server.query(command, is_asking).await {
                Err(Failure::Moved(address)) => (address, false),
                Err(Failure::Ask(address)) => (address, true),
                result => return result.map_err(Failure::into_error),
            };
            #[cfg(feature = "cluster")]
            if let Some(next) = self.cluster().and_then(|cluster| cluster.follow(key, address)) {
                server = next;
                continue;
            }
            if let Failure::NotRun(error) = self.met_a_cluster() {
                return Err(error);
            }
            (Primary(server), is_asking) = (self.primary_for(key).await?, false);
        }
        Err(Failure::Rerouted.into_error())
    }

    /// Every primary that is known so far.
    pub(crate) fn primaries(&self) -> Vec<Primary> {
        self.servers().into_iter().map(Primary).collect()
    }

    pub(crate) async fn primary_for(&self, key: &Key) -> Result<Primary, StoreError> {
        if self.known_server_for(key).is_none() {
            self.discover().await?;
        }
        self.known_primary_for(key).ok_or_else(|| Failure::Rerouted.into_error())
    }

    pub(crate) fn known_primary_for(&self, key: &Key) -> Option<Primary> {
        self.known_server_for(key).map(Primary)
    }

    /// Finds the primaries, by a read that follows redirections.
    pub(crate) async fn discover(&self) -> Result<(), StoreError> {
        let deadline = Instant::now() + self.timeout().max(Duration::from_secs(2));
        let parts = || probe::parts(Key::global());
        let result = self.run_following_cluster(Operation::Peek, parts, deadline, Caller::Background).await;
        result.map(drop).map_err(Failure::into_error)
    }

    #[cfg_attr(not(feature = "cluster"), allow(unused_variables))]
    fn known_server_for(&self, key: &Key) -> Option<Arc<Server>> {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = self.cluster() {
            return cluster.owner(key);
        }
        match &self.topology {
            Topology::Single(server) => Some(server.clone()),
            #[allow(unreachable_patterns, reason = "the other topologies are features")]
            _ => self.servers().pop(),
        }
    }

    /// The primaries that are known so far.
    fn servers(&self) -> Vec<Arc<Server>> {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = self.cluster() {
            return cluster.servers();
        }
        match &self.topology {
            Topology::Single(server) => vec![server.clone()],
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => cluster.servers(),
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinel) => Vec::from_iter(sentinel.server()),
        }
    }

    /// The state of each primary or, until one is known, of the search for them.
    pub(crate) fn health(&self) -> Vec<ServerHealth> {
        let servers = self.servers();
        #[cfg(feature = "cluster")]
        if let Some(cluster) = self.cluster().filter(|_| servers.is_empty()) {
            return vec![cluster.search_health()];
        }
        #[cfg(feature = "sentinel")]
        if let (Topology::Sentinel(sentinel), true) = (&self.topology, servers.is_empty()) {
            return vec![sentinel.search_health()];
        }
        servers.iter().map(|server| server.shared.breaker.health()).collect()
    }

    #[cfg(feature = "cluster")]
    fn cluster(&self) -> Option<&Arc<Cluster>> {
        match &self.topology {
            Topology::Cluster(cluster) => Some(cluster),
            _ => self.found_cluster.get(),
        }
    }

    /// The kind of store, in words.
    #[cfg(feature = "toml")]
    pub(crate) fn topology(&self) -> &'static str {
        #[cfg(feature = "cluster")]
        if self.cluster().is_some() {
            return "Cluster";
        }
        #[cfg(feature = "sentinel")]
        if let Topology::Sentinel(_) = self.topology {
            return "Sentinel";
        }
        if self.is_sharded() { "one endpoint with shards behind it" } else { "standalone" }
    }

    /// Takes the credentials and certificates of `config`, for each server that it names too.
    #[cfg(feature = "toml")]
    pub(crate) fn renew_logins(&self, config: &RedisConfig) {
        let logins = config.logins().unwrap_or_default();
        for (endpoint, login) in self.endpoints.iter().zip(logins.data.into_iter().chain(logins.seeds)) {
            endpoint.renew(login);
        }
    }
}
