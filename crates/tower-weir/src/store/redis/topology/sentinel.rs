//! Follows the primary that Redis Sentinel names.
//!
//! A demoted primary keeps its connections and can take writes for some seconds more, so waiting for
//! an error is not enough: every Sentinel is asked several times a second.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures_util::future::join_all;

use super::discovery::{self, Discovered, POLL_INTERVAL};
use crate::store::{
    Answer,
    redis::{
        connect::{Connector, Endpoint, Node},
        driver::{Job, Server, ServerHealth},
        failure::{Address, Failure},
        options::Options,
    },
};

pub(crate) struct Sentinel {
    master: String,
    sentinels: Vec<Endpoint>,
    /// Has the credentials and certificates for the primary.
    template: Endpoint,
    options: Arc<Options>,
    primary: Discovered<Primary>,
}

struct Primary {
    address: Address,
    /// Rises with each failover, which tells a Sentinel that lags from one that leads.
    epoch: u64,
    server: Arc<Server>,
}

impl Sentinel {
    pub(crate) fn new(
        master: &str,
        template: &Endpoint,
        sentinels: &[Endpoint],
        options: Arc<Options>,
    ) -> Arc<Self> {
        let primary = Discovered::new(format!("Sentinel {template}"));
        let sentinels = sentinels.to_vec();
        let template = template.clone();
        Arc::new(Self { master: master.to_owned(), sentinels, template, options, primary })
    }

    pub(crate) fn server(&self) -> Option<Arc<Server>> {
        self.primary.current().map(|primary| primary.server.clone())
    }

    pub(crate) fn search_health(&self) -> ServerHealth {
        self.primary.health()
    }

    pub(crate) async fn run(self: &Arc<Self>, job: Job) -> Result<Answer, Failure> {
        let primary = self.primary.get(job.deadline, &self.options, || self.watcher()).await?;
        let result = primary.server.run(job).await;
        self.primary.follow_driver(&result, || self.watcher());
        result
    }

    fn watcher(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let follow =
            |sentinel: &Endpoint| follow(Arc::downgrade(self), sentinel.clone(), self.master.clone());
        let all = join_all(self.sentinels.iter().map(follow));
        async { drop(all.await) }
    }

    /// Takes in what one Sentinel says. The last time, that Sentinel gave `previous_epoch`.
    ///
    /// The highest epoch wins, with two exceptions for Sentinels that were rebuilt and count from zero
    /// again: our epoch falls when a Sentinel's own does, and a dead primary yields to any other.
    fn on_answer(&self, address: Address, epoch: u64, previous_epoch: u64) {
        let server = match self.primary.current() {
            Some(known) if known.address == address => {
                if (previous_epoch..=known.epoch).contains(&epoch) {
                    return;
                }
                known.server.clone()
            }
            Some(known) if epoch <= known.epoch && !known.server.shared.breaker.is_open() => return,
            _ => {
                let node = Node { host: address.0.clone(), port: address.1, hostname: None };
                let connector = Connector::Own(self.template.at(node));
                tracing::info!(master = self.master, server = %connector, "following the primary that Sentinel names");
                Arc::new(Server::new(connector, self.options.clone()))
            }
        };
        self.primary.set(Primary { address, epoch, server });
    }
}

/// Listens to one Sentinel, so that a silent one holds up no other.
async fn follow(owner: Weak<Sentinel>, sentinel: Endpoint, master: String) {
    let mut question = redis::pipe();
    // MASTER has the epoch, but keeps the old address until the whole failover has ended.
    question.cmd("SENTINEL").arg("MASTER").arg(&master);
    question.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&master);
    let mut connection = None;
    let mut previous_epoch = 0;
    loop {
        let answer: Result<(HashMap<String, String>, Address), _> =
            discovery::ask(&sentinel, &mut connection, &question).await;
        let Some(owner) = owner.upgrade() else { return };
        match answer {
            Ok((fields, address)) => {
                let epoch = fields.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
                owner.on_answer(address, epoch, previous_epoch);
                previous_epoch = epoch;
            }
            Err(error) => owner.primary.failed(error),
        }
        drop(owner);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
