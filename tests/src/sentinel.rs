use std::collections::HashMap;

use tower_weir::RedisConfig;

use crate::{Redis, block_until, free_port};

/// A primary named `main`, its replica, and three Sentinels.
pub struct Sentinels {
    pub primary: Redis,
    pub replica: Redis,
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port));
        block_until("the replica is in sync", || replica.is_synced_replica());
        let sentinels: Vec<Redis> = (0..3).map(|_| Self::watch(free_port(), primary.port, "")).collect();
        block_until("the Sentinels know each other and the replica", || {
            sentinels.iter().all(|sentinel| {
                let master: HashMap<String, String> = sentinel.get("SENTINEL MASTER main");
                let replicas: Vec<HashMap<String, String>> = sentinel.get("SENTINEL REPLICAS main");
                master["num-other-sentinels"] == "2"
                    && replicas.iter().any(|replica| replica["master-link-status"] == "ok")
            })
        });
        Self { primary, replica, sentinels }
    }

    /// One Sentinel on `port`, with more lines of `config`.
    pub fn watch(port: u16, primary: u16, config: &str) -> Redis {
        let base = format!(
            "sentinel monitor main 127.0.0.1 {primary} 2\nsentinel down-after-milliseconds main 1500\n\
             sentinel failover-timeout main 5000\n"
        );
        Redis::launch(port, &(base + config), &["--sentinel"])
    }

    pub fn config(&self) -> RedisConfig {
        RedisConfig::sentinel("main", self.sentinels.iter().map(Redis::url))
    }
}
