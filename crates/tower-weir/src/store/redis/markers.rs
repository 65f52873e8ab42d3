//! What this instance last saw of the markers by which it notices a Redis that has lost data.
//!
//! Each primary holds a marker that never expires, with an epoch and a number. Instances raise the number while they
//! write. Whoever finds the marker gone, or lower than it last saw, gives it a later epoch, so that every other
//! instance notices too. So a restart that loses nothing is quiet, and an old backup or a lagging replica is not.

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{Cmd, cmd};

use crate::model::{Key, identity, random};

/// An epoch is a time in milliseconds, followed by ten random digits.
const RANDOM_EPOCHS: u64 = 10_000_000_000;

#[derive(Default)]
pub(super) struct Markers {
    /// By the key whose hash tag the marker has. A replica that takes over has the same.
    by_key: Mutex<HashMap<Key, Seen<(u128, u64)>>>,
    /// Each server's count of evicted keys, by its name.
    evictions: Mutex<HashMap<String, Seen<u64>>>,
}

#[derive(Clone, Copy)]
struct Seen<T> {
    value: T,
    /// When the check began, by the steady clock.
    at: u64,
}

impl Markers {
    pub(super) fn is_empty(&self) -> bool {
        self.by_key.lock().is_empty()
    }

    /// The command that checks one marker. `now` is by the wall clock.
    pub(super) fn command(&self, prefix: &str, key: &Key, raise: bool, now: u64) -> Cmd {
        let known = self.by_key.lock().get(key).map(|seen| seen.value);
        let (epoch, number) = known.unwrap_or_default();
        let fresh =
            u128::from(now) * u128::from(RANDOM_EPOCHS) + u128::from(random::unique_id() % RANDOM_EPOCHS);
        // The known epoch may come from a clock that is ahead of ours.
        let next_epoch = fresh.max(epoch.saturating_add(1));

        let mut command = cmd("EVAL");
        command.arg(weir_lua::MARKER).arg(1).arg(identity::redis_key_beside(prefix, key, "epoch"));
        command.arg(known.map_or(String::new(), |_| format!("{epoch:025}"))).arg(number);
        command.arg(format!("{next_epoch:025}")).arg(u8::from(raise));
        command
    }

    /// Takes in that command's `reply`. If it shows a loss, returns when the marker was last seen before that.
    pub(super) fn note_marker(&self, key: &Key, reply: &str, at: u64) -> Option<u64> {
        let (epoch, number) = reply.split_once(':')?;
        let value = (epoch.parse().ok()?, number.parse().ok()?);
        let mut by_key = self.by_key.lock();
        let known = by_key.entry(key.clone()).or_insert(Seen { value, at });
        let previous = *known;
        // A check that began earlier can end later, and its reply is then out of date.
        if value >= known.value {
            *known = Seen { value, at: at.max(known.at) };
        }
        (value.0 > previous.value.0).then_some(previous.at)
    }

    /// Takes in a server's count of evicted keys. If it has risen, returns by how much, and when it was last read.
    pub(super) fn note_evictions(&self, server: &str, value: u64, at: u64) -> Option<(u64, u64)> {
        let mut evictions = self.evictions.lock();
        let known = evictions.entry(server.to_owned()).or_insert(Seen { value, at });
        // The count starts from zero when the server restarts, so only the time shows that a lower one is out of date. A
        // higher one is news even from a check that began earlier, as that may have waited for a connection.
        if at < known.at && value <= known.value {
            return None;
        }
        let previous = std::mem::replace(known, Seen { value, at: at.max(known.at) });
        (value > previous.value).then(|| (value - previous.value, previous.at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_began_earlier_can_show_an_eviction_but_not_a_restart() {
        let markers = Markers::default();
        assert_eq!(markers.note_evictions("redis", 5, 100), None);
        assert_eq!(markers.note_evictions("redis", 4, 90), None);
        assert_eq!(markers.note_evictions("redis", 6, 95), Some((1, 100)));
    }
}
