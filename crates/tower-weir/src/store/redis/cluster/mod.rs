//! Routes requests in a Redis Cluster.
//!
//! The redis crate's Cluster client resends after a dropped connection, which can charge twice, and
//! pauses every shard while it refreshes. So each primary is an ordinary [`Node`] here, with its own
//! queue and breaker, and only redirections are followed.

mod slots;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use self::slots::Shard;
pub(super) use self::slots::slot;
use super::{
    config::RedisConfig,
    connection::Source,
    discovery::{self, Discovered, POLL_INTERVAL},
    endpoint::Endpoint,
    failure::{Address, Failure},
    job::{Passage, Request},
    node::Node,
    settings::Settings,
};
use crate::{
    error::{ConfigError, StoreError, StoreErrorKind},
    store::Answer,
};

const MAX_REDIRECTIONS: usize = 8;
/// How often the map is read when nothing suggests a change, to learn of new replicas.
const QUIET_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Cluster {
    seeds: Vec<Endpoint>,
    /// The credentials and certificates for discovered nodes.
    template: Endpoint,
    settings: Arc<Settings>,
    /// In order of slot.
    map: Discovered<Vec<(Shard, Arc<Node>)>>,
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    /// Rung when the map may be out of date.
    doubt: Arc<Notify>,
}

impl Cluster {
    pub(super) fn new(
        config: &RedisConfig,
        urls: &[String],
        settings: Arc<Settings>,
    ) -> Result<Arc<Self>, ConfigError> {
        let (template, seeds) = config.cluster_seeds(urls)?;
        let map = Discovered::new(format!("Cluster {template}"));
        Ok(Arc::new(Self { seeds, template, settings, map, nodes: Mutex::default(), doubt: Arc::default() }))
    }

    pub(super) async fn run(self: &Arc<Self>, mut request: Request) -> Result<Answer, Failure> {
        request.slot = request.charges.first().map_or(0, |charge| slot(&charge.key));
        let map = self.map.get(request.deadline, || watch(Arc::downgrade(self), self.doubt.clone())).await?;
        let owner = map.get(map.partition_point(|(shard, _)| *shard.slots.end() < request.slot));
        let Some((shard, node)) = owner.filter(|(shard, _)| shard.slots.contains(&request.slot)) else {
            self.doubt.notify_one();
            let problem = format!("no node of the Cluster serves slot {}", request.slot);
            return Err(StoreError::new(StoreErrorKind::Server, problem).into());
        };

        let (mut node, mut result) = (node.clone(), Err(Failure::Split));
        for _ in 0..MAX_REDIRECTIONS {
            result = node.run(request.clone()).await;
            let (address, passage) = match &result {
                Ok(_) => break,
                Err(Failure::Split) if request.charges.len() > 1 => break,
                Err(Failure::Split) => {
                    request.passage = Passage::Alone;
                    continue;
                }
                Err(Failure::Ask(address)) => (address, Passage::Asking),
                Err(Failure::Moved(address)) => {
                    self.doubt.notify_one();
                    (address, Passage::Shared)
                }
                Err(Failure::Error(error)) => {
                    if error.kind().blames_server() {
                        self.doubt.notify_one();
                    }
                    break;
                }
            };
            node = self.node(&slots::resolve(address.clone(), &shard.primary.0))?;
            request.passage = passage;
        }
        result
    }

    fn node(&self, address: &Address) -> Result<Arc<Node>, StoreError> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.get(address) {
            return Ok(node.clone());
        }
        let source = Source::own(&self.template.at(address)).map_err(discovery::unusable)?;
        let node = Arc::new(Node::new(source, self.settings.clone()));
        nodes.insert(address.clone(), node.clone());
        Ok(node)
    }

    /// Whom to ask for the map: the nodes that seem well first, starting further on each `turn` so
    /// that one with a stale view is not believed for long.
    fn informants(&self, turn: usize) -> Vec<Endpoint> {
        let map = self.map.current().unwrap_or_default();
        let well = map.iter().filter(|(_, node)| !node.is_down()).map(|(shard, _)| &shard.primary);
        let mut addresses: Vec<_> = well.chain(map.iter().flat_map(|(shard, _)| &shard.replicas)).collect();
        addresses.sort();
        addresses.dedup();
        let start = turn % addresses.len().max(1);
        addresses.rotate_left(start);
        addresses
            .into_iter()
            .map(|address| self.template.at(address))
            .chain(self.seeds.iter().cloned())
            .collect()
    }

    fn adopt(&self, shards: Vec<Shard>) -> Result<(), StoreError> {
        self.nodes.lock().retain(|address, _| shards.iter().any(|shard| shard.primary == *address));
        let mut map = Vec::new();
        for shard in shards {
            map.push((self.node(&shard.primary).map(|node| (shard, node)))?);
        }
        // Widest last, as a key is found soonest in it.
        let mut widest = HashMap::new();
        map.sort_by_key(|(shard, _)| shard.slots.len());
        widest.extend(map.iter().map(|(shard, node)| (&shard.primary, (shard, node))));
        widest.into_values().for_each(|(shard, node)| node.probe_with(shard.some_key()));
        map.sort_by_key(|(shard, _)| *shard.slots.start());
        self.map.set(map);
        Ok(())
    }
}

async fn watch(owner: Weak<Cluster>, doubt: Arc<Notify>) {
    for turn in 0.. {
        let Some(informants) = owner.upgrade().map(|cluster| cluster.informants(turn)) else { return };
        let shards = first_answer(informants, &owner).await;
        let Some(cluster) = owner.upgrade() else { return };
        let adopted = shards
            .is_some_and(|shards| cluster.adopt(shards).map_err(|error| cluster.map.failed(error)).is_ok());
        let settled = adopted && !cluster.nodes.lock().values().any(|node| node.is_down());
        drop(cluster);
        sleep(POLL_INTERVAL).await;
        if settled {
            let _ = timeout(QUIET_INTERVAL, doubt.notified()).await;
        }
    }
}

/// Asks one informant after another, without waiting long for any.
async fn first_answer(informants: Vec<Endpoint>, owner: &Weak<Cluster>) -> Option<Vec<Shard>> {
    let (mut informants, mut asked) = (informants.into_iter(), FuturesUnordered::new());
    loop {
        asked.extend(informants.next().map(slots::read));
        match timeout(POLL_INTERVAL, asked.next()).await {
            Ok(answer) => match answer? {
                Ok(shards) => return Some(shards),
                Err(error) => owner.upgrade()?.map.failed(error),
            },
            Err(_) => continue,
        }
    }
}
