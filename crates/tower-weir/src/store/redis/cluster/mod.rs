//! Routes jobs in a Redis Cluster.
//!
//! The redis crate's Cluster client resends after a dropped connection, which can charge twice, and
//! pauses every shard while it refreshes. So each primary is an ordinary [`Server`] here, with its own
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
use super::{
    connector::Connector,
    discovery::{Discovered, POLL_INTERVAL, Seeds},
    endpoint::Endpoint,
    failure::{Address, Failure},
    job::{Job, Sharing},
    options::Options,
    server::Server,
};
use crate::{
    error::{StoreError, StoreErrorKind},
    store::Answer,
};

const MAX_REDIRECTIONS: usize = 8;
/// How often the map is read when nothing suggests a change, to learn of new replicas.
const QUIET_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Cluster {
    seeds: Seeds,
    options: Arc<Options>,
    /// In order of slot.
    map: Discovered<Vec<(Shard, Arc<Server>)>>,
    servers: Mutex<HashMap<Address, Arc<Server>>>,
    /// Asks the watcher to read the map again, because it may be out of date.
    refresh: Arc<Notify>,
}

impl Cluster {
    pub(super) fn new(seeds: Seeds, options: Arc<Options>) -> Arc<Self> {
        options.set_sharded();
        let map = Discovered::new(format!("Cluster {}", seeds.template));
        Arc::new(Self { seeds, options, map, servers: Mutex::default(), refresh: Arc::default() })
    }

    pub(super) async fn run(self: &Arc<Self>, mut job: Job) -> Result<Answer, Failure> {
        let slot = job.charges.first().map_or(0, |charge| slots::slot(&charge.key));
        let map = self.map.get(job.deadline, &self.options, || self.watcher()).await?;
        let owner = map.get(map.partition_point(|(shard, _)| *shard.slots.end() < slot));
        let Some((shard, server)) = owner.filter(|(shard, _)| shard.slots.contains(&slot)) else {
            self.refresh.notify_one();
            let problem = format!("no node of the Cluster serves slot {slot}");
            return Err(Failure::NotRun(StoreError::new(StoreErrorKind::Server, problem)));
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
            result = self.server(&slots::resolve(address, &shard.primary.0)).run(job.clone()).await;
        }
        self.map.follow_driver(&result, || self.watcher());
        result
    }

    fn watcher(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        watch(Arc::downgrade(self), self.refresh.clone())
    }

    fn server(&self, address: &Address) -> Arc<Server> {
        let new = || {
            Arc::new(Server::new(
                Connector::Own(self.seeds.template.at(address).into()),
                self.options.clone(),
            ))
        };
        self.servers.lock().entry(address.clone()).or_insert_with(new).clone()
    }

    /// The nodes to ask for the map: those that seem well, and then the seeds. Each `round` starts
    /// with another, so that one with a stale view is not believed for long.
    fn nodes_to_ask(&self, round: usize) -> Vec<Endpoint> {
        let map = self.map.current().unwrap_or_default();
        let well = map.iter().filter(|(_, server)| !server.shared.breaker.is_open());
        let replicas = map.iter().flat_map(|(shard, _)| &shard.replicas);
        let mut addresses: Vec<_> = well.map(|(shard, _)| &shard.primary).chain(replicas).collect();
        addresses.sort();
        addresses.dedup();
        let start = round % addresses.len().max(1);
        addresses.rotate_left(start);
        let known = addresses.into_iter().map(|address| self.seeds.template.at(address));
        known.chain(self.seeds.endpoints.iter().cloned()).collect()
    }

    fn adopt(&self, mut shards: Vec<Shard>) {
        self.servers.lock().retain(|address, _| shards.iter().any(|shard| shard.primary == *address));
        // A primary can have several ranges of slots. A key for its probes is found soonest in the widest.
        shards.sort_by_key(|shard| shard.slots.len());
        let widest: HashMap<&Address, &Shard> = shards.iter().map(|shard| (&shard.primary, shard)).collect();
        for (address, shard) in widest {
            *self.server(address).shared.probe_key.lock() = shard.some_key();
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
        Err(Failure::NotRun(error) | Failure::MayHaveRun(error)) => error.kind().blames_server(),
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
    let (mut nodes, mut asked) = (nodes.into_iter(), FuturesUnordered::new());
    loop {
        asked.extend(nodes.next().map(slots::read));
        match timeout(POLL_INTERVAL, asked.next()).await {
            Ok(answer) => match answer? {
                Ok(shards) => return Some(shards),
                Err(error) => owner.upgrade()?.map.failed(error),
            },
            Err(_) => continue,
        }
    }
}
