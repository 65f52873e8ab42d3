//! Routes jobs in a Redis Cluster.
//!
//! The redis crate's Cluster client resends after a dropped connection, which can charge twice, and
//! pauses every shard while it refreshes. So each primary is an ordinary [`Server`] here, with its own
//! queue and breaker, and only redirections are followed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    discovery::{Discovered, POLL_INTERVAL},
    hash_slots,
    hash_slots::Shard,
};
use crate::{
    model::{Key, StoreError, StoreErrorKind},
    store::{
        Answer,
        redis::{
            connect::{Connector, Endpoint, Node},
            driver::{Job, Server, ServerHealth, Sharing},
            failure::{Address, Failure},
            options::Options,
        },
    },
};

const MAX_REDIRECTIONS: usize = 8;
/// How often the map is read when nothing suggests a change, to learn of new replicas.
const QUIET_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Cluster {
    seeds: Vec<Endpoint>,
    /// Has the credentials and certificates for the nodes that are discovered.
    template: Endpoint,
    options: Arc<Options>,
    /// In order of slot.
    map: Discovered<Vec<(Shard, Arc<Server>)>>,
    servers: Mutex<BTreeMap<Node, Arc<Server>>>,
    /// Asks the watcher to read the map again, because it may be out of date.
    refresh: Arc<Notify>,
}

impl Cluster {
    pub(crate) fn new(template: &Endpoint, seeds: &[Endpoint], options: Arc<Options>) -> Arc<Self> {
        options.set_cluster();
        Arc::new(Self {
            seeds: seeds.to_vec(),
            template: template.clone(),
            options,
            map: Discovered::new(format!("Cluster {template}")),
            servers: Mutex::default(),
            refresh: Arc::default(),
        })
    }

    pub(crate) fn servers(&self) -> Vec<Arc<Server>> {
        self.servers.lock().values().cloned().collect()
    }

    pub(crate) fn owner(&self, key: &Key) -> Option<Arc<Server>> {
        let map = self.map.current()?;
        let slot = hash_slots::slot(key);
        map.iter().find(|(shard, _)| shard.slots.contains(&slot)).map(|(_, server)| server.clone())
    }

    pub(crate) fn search_health(&self) -> ServerHealth {
        self.map.health()
    }

    /// Fails if some slot has no primary.
    pub(crate) fn key_on_each_primary(&self) -> Result<Vec<Key>, Failure> {
        let map = self.map.current().unwrap_or_default();
        if let Some(slot) = hash_slots::first_unserved(map.iter().map(|(shard, _)| shard)) {
            return Err(self.unserved(slot));
        }
        // A node that only a redirection has named has no slots yet.
        let primaries = self
            .servers()
            .into_iter()
            .filter(|server| map.iter().any(|(_, known)| Arc::ptr_eq(known, server)));
        Ok(primaries.map(|server| server.shared.probe_key.lock().clone()).collect())
    }

    fn unserved(&self, slot: u16) -> Failure {
        self.refresh.notify_one();
        let problem = format!(
            "no node of the Cluster serves slot {slot}; assign it, as `redis-cli --cluster fix` does"
        );
        Failure::NotRun(StoreError::new(StoreErrorKind::Server, problem))
    }

    pub(crate) async fn run(self: &Arc<Self>, mut job: Job) -> Result<Answer, Failure> {
        let slot = job.charges().next().map_or(0, |charge| hash_slots::slot(&charge.key));
        let map = self.map.get(job.deadline, &self.options, || self.watcher()).await?;
        let owner = map.get(map.partition_point(|(shard, _)| *shard.slots.end() < slot));
        let Some((shard, server)) = owner.filter(|(shard, _)| shard.slots.contains(&slot)) else {
            return Err(self.unserved(slot));
        };

        let mut result = server.run(job.clone()).await;
        for _ in 0..MAX_REDIRECTIONS {
            if suggests_a_new_map(&result) {
                self.refresh.notify_one();
            }
            let address;
            (address, job.sharing) = match result {
                Err(Failure::Ask(address)) => (address, Sharing::Asking),
                Err(Failure::Moved(address)) => (address, Sharing::Any),
                _ => break,
            };
            let node = hash_slots::redirected_to(address, &shard.primary, map.iter().map(|(shard, _)| shard));
            result = self.server(&node).run(job.clone()).await;
        }
        self.map.follow_driver(&result, || self.watcher());
        result
    }

    /// The node that a redirection for `key` means. The map is read again, as it may be out of date.
    pub(crate) fn follow(&self, key: &Key, address: Address) -> Option<Arc<Server>> {
        self.refresh.notify_one();
        let map = self.map.current()?;
        let slot = hash_slots::slot(key);
        let shards = || map.iter().map(|(shard, _)| shard);
        let from = shards().find(|shard| shard.slots.contains(&slot))?;
        Some(self.server(&hash_slots::redirected_to(address, &from.primary, shards())))
    }

    fn watcher(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        watch(Arc::downgrade(self), self.refresh.clone())
    }

    fn server(&self, node: &Node) -> Arc<Server> {
        let new =
            || Arc::new(Server::new(Connector::Own(self.template.at(node.clone())), self.options.clone()));
        self.servers.lock().entry(node.clone()).or_insert_with(new).clone()
    }

    /// The nodes to ask for the map: those that seem well, and then the seeds. Each `round` starts
    /// with another, so that one with a stale view is not believed for long.
    fn nodes_to_ask(&self, round: usize) -> Vec<Endpoint> {
        let map = self.map.current().unwrap_or_default();
        let well = map.iter().filter(|(_, server)| !server.shared.breaker.is_open());
        let replicas = map.iter().flat_map(|(shard, _)| &shard.replicas);
        let mut nodes: Vec<_> = well.map(|(shard, _)| &shard.primary).chain(replicas).collect();
        nodes.sort();
        nodes.dedup();
        let start = round % nodes.len().max(1);
        nodes.rotate_left(start);
        let known = nodes.into_iter().map(|node| self.template.at(node.clone()));
        known.chain(self.seeds.iter().cloned()).collect()
    }

    fn adopt(&self, mut shards: Vec<Shard>) {
        self.servers.lock().retain(|node, _| shards.iter().any(|shard| shard.primary == *node));
        // A primary can have several ranges of slots. A key for its probes is found soonest in the widest.
        shards.sort_by_key(|shard| shard.slots.len());
        let widest: BTreeMap<&Node, &Shard> = shards.iter().map(|shard| (&shard.primary, shard)).collect();
        for (node, shard) in widest {
            let server = self.server(node);
            *server.shared.probe_key.lock() = shard.some_key();
            let its_shards = shards.iter().filter(|shard| shard.primary == *node);
            let slots = Vec::from_iter(its_shards.map(|shard| shard.slots.clone()));
            let holds = move |key: &Key| slots.iter().any(|range| range.contains(&hash_slots::slot(key)));
            *server.shared.holds.lock() = Arc::new(holds);
        }

        shards.sort_by_key(|shard| *shard.slots.start());
        let with_server = |shard: Shard| {
            let server = self.server(&shard.primary);
            (shard, server)
        };
        self.map.set(shards.into_iter().map(with_server).collect());
    }

    fn has_a_primary_down(&self) -> bool {
        self.servers.lock().values().any(|server| server.shared.breaker.is_open())
    }
}

fn suggests_a_new_map(result: &Result<Answer, Failure>) -> bool {
    match result {
        Err(Failure::Moved(_)) => true,
        Err(Failure::NotRun(error) | Failure::MayHaveRun(error) | Failure::Unconfirmed(error, _)) => {
            error.kind().blames_server()
        }
        _ => false,
    }
}

/// Reads the map often while something is wrong, and otherwise when asked to `refresh`.
async fn watch(owner: Weak<Cluster>, refresh: Arc<Notify>) {
    for round in 0.. {
        let Some(nodes) = owner.upgrade().map(|cluster| cluster.nodes_to_ask(round)) else { return };
        let shards = first_answer(nodes, &owner).await;
        let Some(cluster) = owner.upgrade() else { return };
        let was_read = shards.is_some();
        if let Some(shards) = shards {
            cluster.adopt(shards);
        }
        let is_well = was_read && !cluster.has_a_primary_down();
        drop(cluster);
        sleep(POLL_INTERVAL).await;
        if is_well {
            let _ = timeout(QUIET_INTERVAL, refresh.notified()).await;
        }
    }
}

/// Asks one node after another, without waiting long for any.
async fn first_answer(nodes: Vec<Endpoint>, owner: &Weak<Cluster>) -> Option<Vec<Shard>> {
    let mut nodes = nodes.into_iter();
    let mut asked = FuturesUnordered::new();
    loop {
        asked.extend(nodes.next().map(hash_slots::read));
        match timeout(POLL_INTERVAL, asked.next()).await {
            Ok(answer) => match answer? {
                Ok(shards) => return Some(shards),
                Err(error) => owner.upgrade()?.map.failed(error),
            },
            Err(_) => continue,
        }
    }
}
