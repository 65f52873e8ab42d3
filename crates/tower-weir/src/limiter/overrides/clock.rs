//! The time by which overrides and blocks end. It is Redis's, so that an operator's slow clock cannot make one void.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use redis::cmd;

use crate::{
    model::{Clock, Key, StoreError, identity},
    store::redis::RedisStore,
};

/// Stands for an offset until Redis's time has been read.
const UNKNOWN: i64 = i64::MIN;

pub(super) struct RedisClock {
    clock: Clock,
    /// Redis's time less this machine's steady clock.
    offset: AtomicI64,
}

impl RedisClock {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, offset: AtomicI64::new(UNKNOWN) }
    }

    pub(super) fn now(&self) -> u64 {
        match self.offset.load(Relaxed) {
            UNKNOWN => self.clock.wall_ms(),
            offset => self.clock.steady_ms().saturating_add_signed(offset),
        }
    }

    /// The time that the application gives Redis in place of its own, if it does.
    pub(super) fn supplied_ms(&self) -> Option<u64> {
        self.clock.supplied_ms()
    }

    pub(super) async fn read(&self, store: &RedisStore) -> Result<(), StoreError> {
        if self.supplied_ms().is_some() {
            return Ok(());
        }
        // A proxy passes on only the commands that name a key.
        let name = identity::redis_key_beside(store.prefix(), &Key::global(), "overrides");
        let (seconds, micros): (u32, u32) = store
            .query(&Key::global(), cmd("EVAL").arg("return redis.call('TIME')").arg(1).arg(name))
            .await?;
        let time = i64::from(seconds) * 1000 + i64::from(micros) / 1000;
        self.offset.store(time - self.clock.steady_ms() as i64, Relaxed);
        Ok(())
    }
}
