//! Follows the primary that Redis Sentinel names.
//!
//! A demoted primary keeps its connections and can take writes for some seconds more, so waiting for
//! an error is not enough: every Sentinel is asked several times a second.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures_util::future::join_all;

use super::{
    config::RedisConfig,
    connection::Source,
    discovery::{self, Discovered, POLL_INTERVAL},
    endpoint::Endpoint,
    failure::{Address, Failure},
    job::Request,
    node::Node,
    settings::Settings,
};
use crate::{
    error::{ConfigError, StoreError},
    store::Answer,
};

pub(super) struct Sentinel {
    master: String,
    sentinels: Vec<Endpoint>,
    /// The primary's credentials and certificates.
    template: Endpoint,
    settings: Arc<Settings>,
    primary: Discovered<Primary>,
}

struct Primary {
    address: Address,
    /// Rises with each failover, which tells a Sentinel that lags from one that leads.
    epoch: u64,
    node: Arc<Node>,
}

impl Sentinel {
    pub(super) fn new(
        config: &RedisConfig,
        master: &str,
        urls: &[String],
        settings: Arc<Settings>,
    ) -> Result<Arc<Self>, ConfigError> {
        let (template, sentinels) = config.sentinels(urls)?;
        let primary = Discovered::new(format!("Sentinel {template}"));
        Ok(Arc::new(Self { master: master.to_owned(), sentinels, template, settings, primary }))
    }

    pub(super) async fn run(self: &Arc<Self>, request: Request) -> Result<Answer, Failure> {
        let watcher = || {
            let follow =
                |sentinel: &Endpoint| follow(Arc::downgrade(self), sentinel.clone(), self.master.clone());
            let all = join_all(self.sentinels.iter().map(follow));
            async { drop(all.await) }
        };
        self.primary.get(request.deadline, watcher).await?.node.run(request).await
    }

    /// Epochs start again when the Sentinels are rebuilt. So the epoch falls with a Sentinel's own,
    /// which was `before`, and a dead primary yields to any other.
    fn heard(&self, address: Address, epoch: u64, before: u64) -> Result<(), StoreError> {
        let node = match self.primary.current() {
            Some(known) if known.address == address && (epoch > known.epoch || epoch < before) => {
                known.node.clone()
            }
            Some(known) if known.address == address || epoch <= known.epoch && !known.node.is_down() => {
                return Ok(());
            }
            _ => {
                let source = Source::own(&self.template.at(&address)).map_err(discovery::unusable)?;
                tracing::info!(master = self.master, server = %source.name, "following the primary that Sentinel names");
                Arc::new(Node::new(source, self.settings.clone()))
            }
        };
        self.primary.set(Primary { address, epoch, node });
        Ok(())
    }
}

/// Listens to one Sentinel, so that a silent one holds up no other.
async fn follow(owner: Weak<Sentinel>, sentinel: Endpoint, master: String) {
    let mut question = redis::pipe();
    // MASTER has the epoch, but keeps the old address until the whole failover has ended.
    question.cmd("SENTINEL").arg("MASTER").arg(&master);
    question.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&master);
    let (mut connection, mut latest) = (None, 0);
    loop {
        let answer = discovery::ask(&sentinel, &mut connection, &question).await;
        let Some(owner) = owner.upgrade() else { return };
        let heard = answer.and_then(|(fields, address): (HashMap<String, String>, Address)| {
            let epoch = fields.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
            owner.heard(address, epoch, std::mem::replace(&mut latest, epoch))
        });
        if let Err(error) = heard {
            owner.primary.failed(error);
        }
        drop(owner);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
