//! Counters in Redis.
//!
//! A request finds its [`Node`] here and joins its queue. The node's `driver` takes a `batch` off
//! the queue, and a `call` sends it as the `script` expects and hands out the answers.

mod background;
mod batch;
mod breaker;
mod call;
#[cfg(feature = "cluster")]
mod cluster;
mod config;
mod connection;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod discovery;
mod driver;
mod endpoint;
mod failure;
mod job;
mod node;
mod pace;
mod queue;
mod script;
#[cfg(feature = "sentinel")]
mod sentinel;
mod settings;

use std::sync::Arc;

use tokio::time::Instant;

pub use self::config::RedisConfig;
use self::{config::Target, connection::Source, job::Request, node::Node};
pub(crate) use self::{failure::Failure, settings::Settings};
use super::{Answer, Charges, Operation};
use crate::{error::ConfigError, key::Key};

pub(crate) struct RedisStore {
    topology: Topology,
    settings: Arc<Settings>,
}

enum Topology {
    Single(Node),
    #[cfg(feature = "cluster")]
    Cluster(Arc<cluster::Cluster>),
    #[cfg(feature = "sentinel")]
    Sentinel(Arc<sentinel::Sentinel>),
}

impl RedisStore {
    pub(crate) fn new(config: &RedisConfig, settings: Settings) -> Result<Self, ConfigError> {
        let settings = Arc::new(settings);
        let single = |source| Topology::Single(Node::new(source, settings.clone()));
        let topology = match &config.target {
            Target::Url(url) => single(Source::own(&config.endpoint(url)?)?),
            Target::Pool(pool) => single(config.lend(pool)?),
            #[cfg(feature = "cluster")]
            Target::Cluster(urls) => {
                Topology::Cluster(cluster::Cluster::new(config, urls, settings.clone())?)
            }
            #[cfg(feature = "sentinel")]
            Target::Sentinel { master, urls } => {
                Topology::Sentinel(sentinel::Sentinel::new(config, master, urls, settings.clone())?)
            }
        };
        Ok(Self { topology, settings })
    }

    /// The deadline of a request that starts now.
    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.settings.timeout
    }

    /// Charges can share a script only if their keys have the same slot.
    #[cfg_attr(not(feature = "cluster"), allow(unused_variables))]
    pub(crate) fn slot(&self, key: &Key) -> u16 {
        #[cfg(feature = "cluster")]
        if let Topology::Cluster(_) = self.topology {
            return cluster::slot(key);
        }
        0
    }

    /// Runs `operation` on charges of one slot, atomically. The first poll puts it in the queue.
    pub(crate) async fn run(
        &self,
        operation: Operation,
        charges: Charges,
        deadline: Instant,
    ) -> Result<Answer, Failure> {
        let request = Request::new(operation, charges, deadline, &self.settings);
        match &self.topology {
            Topology::Single(node) => node.run(request).await.map_err(Failure::outside_cluster),
            #[cfg(feature = "cluster")]
            Topology::Cluster(cluster) => Box::pin(cluster.run(request)).await,
            #[cfg(feature = "sentinel")]
            Topology::Sentinel(sentinel) => {
                Box::pin(sentinel.run(request)).await.map_err(Failure::outside_cluster)
            }
        }
    }
}
