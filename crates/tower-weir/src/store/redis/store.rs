//! Sends each job to the server that holds its keys.

use std::{sync::Arc, time::Duration};

use tokio::{runtime::Handle, time::Instant};

#[cfg(feature = "cluster")]
use super::cluster::Cluster;
#[cfg(feature = "sentinel")]
use super::sentinel::Sentinel;
use super::{
    config::{Location, RedisConfig},
    connector::Connector,
    failure::Failure,
    job::{Caller, Job},
    options::Options,
    server::Server,
};
use crate::{
    charge::Charges,
    error::ConfigError,
    store::{Answer, Operation},
};

pub(crate) struct RedisStore {
    topology: Topology,
    options: Arc<Options>,
}

enum Topology {
    Single(Server),
    #[cfg(feature = "cluster")]
    Cluster(Arc<Cluster>),
    #[cfg(feature = "sentinel")]
    Sentinel(Arc<Sentinel>),
}

impl RedisStore {
    pub(crate) fn new(config: &RedisConfig, options: Options) -> Result<Self, ConfigError> {
        let options = Arc::new(options);
        let single = |connector| Topology::Single(Server::new(connector, options.clone()));
        let topology = match &config.location {
            Location::Url(url) => single(Connector::Own(config.endpoint(url)?.into())),
            Location::Pool(pool) => single(config.lend(pool)?),
            #[cfg(feature = "cluster")]
            Location::Cluster(urls) => {
                Topology::Cluster(Cluster::new(config.cluster_seeds(urls)?, options.clone()))
            }
            #[cfg(feature = "sentinel")]
            Location::Sentinel { master, urls } => {
                Topology::Sentinel(Sentinel::new(master, config.sentinels(urls)?, options.clone()))
            }
        };
        Ok(Self { topology, options })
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
        self.options.runtime.lock().clone()
    }

    /// Whether charges can share a script only if they have the same key.
    pub(crate) fn is_sharded(&self) -> bool {
        self.options.is_sharded()
    }

    /// Runs `operation` on the charges, atomically. The first poll puts it in the queue.
    pub(crate) async fn run(
        &self,
        operation: Operation,
        charges: Charges,
        deadline: Instant,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let job = Job::new(operation, charges, deadline, caller, &self.options.clock);
        match &self.topology {
            Topology::Single(server) => server.run(job).await.map_err(Failure::outside_cluster),
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => Box::pin(cluster.run(job)).await,
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinel) => {
                Box::pin(sentinel.run(job)).await.map_err(Failure::outside_cluster)
            }
        }
    }
}
