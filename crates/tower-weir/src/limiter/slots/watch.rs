//! Reads the clock of each primary, for its pulse.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{MissedTickBehavior, interval},
};

use super::pulse::{BEAT_MS, Pulse};
use crate::{
    limiter::remote::Remote,
    model::Key,
    store::redis::{Periodic, Primary},
};

pub(super) struct Watch {
    remote: Arc<Remote>,
    /// By a key that the primary holds, so that its successor in a failover has the same.
    pulses: Mutex<HashMap<Key, Pulse>>,
    /// Rings when a gap has ended.
    pub(super) gap: Notify,
    task: Periodic,
}

impl Watch {
    /// It runs before any slots are asked for, as the first acquire may come just after an outage.
    pub(super) fn start(remote: Arc<Remote>) -> Arc<Self> {
        let (pulses, gap, task) = Default::default();
        let watch = Arc::new(Self { remote, pulses, gap, task });
        watch.keep_running();
        watch
    }

    pub(super) fn keep_running(self: &Arc<Self>) {
        // A test that moves a manual clock means that time to have passed.
        if self.remote.clock.manual_ms().is_none() {
            self.task.ensure(&self.remote.store, || run(Arc::downgrade(self)));
        }
    }

    /// Runs `ask` on the pulse of the primary that holds `key`, if it has one yet.
    pub(super) fn pulse_of<T>(&self, key: &Key, ask: impl FnOnce(&mut Pulse) -> T) -> Option<T> {
        let name = self.remote.store.known_primary_for(key)?.key();
        self.pulses.lock().get_mut(&name).map(ask)
    }

    /// Gives back the primary's name.
    async fn beat(self: Arc<Self>, primary: Primary) -> String {
        let Remote { store, clock, .. } = &*self.remote;
        let time = primary.time_ms(store.prefix(), clock).await;
        let mut pulses = self.pulses.lock();
        let pulse = pulses.entry(primary.key()).or_default();
        match time {
            Ok(time) if pulse.beat(time, clock.steady_ms()) => self.gap.notify_one(),
            Ok(_) => {}
            Err(_) => pulse.missed(),
        }
        primary.name().to_owned()
    }
}

/// Runs until the limiter is gone. A primary that hangs holds up no other.
async fn run(watch: Weak<Watch>) {
    let (mut ticks, mut beats, mut asked) =
        (interval(Duration::from_millis(BEAT_MS)), FuturesUnordered::new(), Vec::<String>::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(answered) = beats.next() => asked.retain(|name| *name != answered),
            _ = ticks.tick() => {
                let Some(watch) = watch.upgrade() else { return };
                for primary in watch.remote.store.primaries() {
                    if !asked.iter().any(|name| name == primary.name()) {
                        asked.push(primary.name().to_owned());
                        beats.push(watch.clone().beat(primary));
                    }
                }
            }
        }
    }
}
