use tower_weir::{Key, RedisConfig};

use crate::{Redis, block_until};

/// Three primaries, and after them any replicas.
pub struct Cluster {
    pub nodes: Vec<Redis>,
}

impl Cluster {
    pub fn start(with_replicas: bool) -> Self {
        Self::with(with_replicas, |_| String::new())
    }

    /// `config` gives more lines for the node on a port.
    pub fn with(with_replicas: bool, config: impl Fn(u16) -> String) -> Self {
        let base = "cluster-enabled yes\ncluster-node-timeout 1500\ncluster-require-full-coverage no\n\
                    cluster-replica-validity-factor 0\nrepl-ping-replica-period 1\n";
        let start = |_| {
            let port = crate::free_port();
            Redis::launch(port, &format!("{base}{}", config(port)), &[])
        };
        let nodes: Vec<Redis> = (0..if with_replicas { 6 } else { 3 }).map(start).collect();
        for (n, node) in nodes.iter().enumerate() {
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", n + 1));
        }
        for (n, primary) in nodes[..3].iter().enumerate() {
            let slots: Vec<String> =
                (n * 16384 / 3..(n + 1) * 16384 / 3).map(|slot| slot.to_string()).collect();
            primary.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        }
        for (n, node) in nodes.iter().enumerate() {
            nodes[..n].iter().for_each(|other| node.run(&format!("CLUSTER MEET 127.0.0.1 {}", other.port)));
        }
        for (replica, primary) in nodes[3..].iter().zip(&nodes) {
            let follow = format!("CLUSTER REPLICATE {}", primary.get::<String>("CLUSTER MYID"));
            block_until("the replica knows its primary", || replica.try_get::<()>(&follow).is_ok());
        }
        block_until("the Cluster is up", || {
            let is_up = |node: &Redis| {
                let (info, view): (String, String) = (node.get("CLUSTER INFO"), node.get("CLUSTER NODES"));
                info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
                    && view.matches("slave").count() == nodes.len() - 3
            };
            nodes.iter().all(is_up) && nodes[3..].iter().all(Redis::is_synced_replica)
        });
        Self { nodes }
    }

    /// One node that has every slot. Like ElastiCache Serverless, it is one endpoint that keeps slot rules.
    pub fn of_one_node(config: &str) -> Redis {
        let node = Redis::with(&format!("cluster-enabled yes\n{config}"));
        let slots = Vec::from_iter((0..16384).map(|slot| slot.to_string()));
        node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        block_until("the node is up", || node.get::<String>("CLUSTER INFO").contains("cluster_state:ok"));
        node
    }

    pub fn config(&self) -> RedisConfig {
        RedisConfig::cluster(self.nodes[..3].iter().map(Redis::url))
    }

    pub fn slot(&self, key: &Key) -> usize {
        self.nodes[2].get(&format!("CLUSTER KEYSLOT {key}"))
    }

    /// Moves a slot and its keys from one primary to another, one key at a time.
    pub fn move_slot(&self, slot: usize, from: usize, to: usize) {
        let [from, to] = [from, to].map(|index| &self.nodes[index]);
        let id = |node: &Redis| node.get::<String>("CLUSTER MYID");
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        while let [name] = &from.get::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))[..] {
            from.run(&format!("MIGRATE 127.0.0.1 {} {name} 0 30000", to.port));
        }
        for node in [to, from] {
            node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
        }
    }

    /// New keys whose slots this shard had at the start.
    pub fn keys_on(&self, shard: usize, count: usize) -> Vec<Key> {
        let slots = shard * 16384 / 3..(shard + 1) * 16384 / 3;
        let keys = std::iter::repeat_with(|| Key::id(fastrand::u64(..)));
        keys.filter(|key| slots.contains(&self.slot(key))).take(count).collect()
    }
}
