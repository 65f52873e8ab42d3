//! The claims on events in Redis, and the outbox in which other instances find an event whose owner has died.
//! `side/threshold.lua` has their format.

use std::{sync::Arc, time::Duration};

use redis::cmd;

use super::event::Threshold;
use crate::{
    limiter::remote::Remote,
    model::{DAY_MS, Key, StoreError, identity, random},
};

/// A claim ends after this long, unless its owner renews it.
pub(super) const CLAIM_TIME: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    Done,
    Ours,
    Theirs,
}

pub(super) struct Claims {
    remote: Arc<Remote>,
    instance: u64,
}

impl Claims {
    pub(super) fn new(remote: Arc<Remote>) -> Self {
        Self { remote, instance: random::unique_id() }
    }

    /// Takes or renews the claim on an `event`, unless another instance has it.
    pub(super) async fn claim(&self, event: &Threshold) -> Result<Claim, StoreError> {
        self.run(event, CLAIM_TIME).await
    }

    pub(super) async fn mark_done(&self, event: &Threshold) -> Result<Claim, StoreError> {
        self.run(event, Duration::ZERO).await
    }

    /// The events that some instance has claimed, and none has announced yet.
    pub(super) async fn outbox(&self) -> Result<Vec<Threshold>, StoreError> {
        let [outbox]: [Option<String>; 1] =
            self.remote.store.query(&Key::global(), cmd("MGET").arg(self.name("thresholds"))).await?;
        let outbox = outbox.unwrap_or_default();
        Ok(outbox.lines().filter_map(|line| Threshold::decode(line.split_once(' ')?.1)).collect())
    }

    async fn run(&self, event: &Threshold, claim_time: Duration) -> Result<Claim, StoreError> {
        let Remote { store, clock, .. } = &*self.remote;
        // A subscription's end can be moved later, so an event is remembered for one more window.
        let length = event.window.end.saturating_sub(event.window.start);
        let lifetime = event.window.end.saturating_sub(clock.wall_ms()) + length + DAY_MS;
        let mut command = cmd("EVAL");
        command.arg(weir_lua::THRESHOLD).arg(2);
        command.arg(self.name(&format!("threshold={}", event.id()))).arg(self.name("thresholds"));
        command.arg(clock.supplied_ms().map_or(-1, |now| now as i64)).arg(self.instance);
        command.arg(event.id()).arg(event.encode()).arg(claim_time.as_millis() as u64).arg(lifetime);
        Ok(match store.query(&Key::global(), &command).await? {
            0 => Claim::Done,
            1 => Claim::Ours,
            _ => Claim::Theirs,
        })
    }

    fn name(&self, name: &str) -> String {
        identity::redis_key_beside(self.remote.store.prefix(), &Key::global(), name)
    }
}
