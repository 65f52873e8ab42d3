//! Notices a Redis that has lost data, which would otherwise refill every quota in silence.
//!
//! Each primary holds a marker that never expires. It has a random token, because the first instance to find it gone
//! puts a new one in its place, and the others must notice too.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::cmd;

use super::local_state::LocalState;
use crate::{
    model::{Charge, Key, StoreError, StoreErrorKind, identity},
    observe::Reason,
    store::redis::{Primary, RedisStore},
};

/// A reset's note lasts long enough for every instance to have checked its blocks.
const RESET_NOTE_MS: u64 = 120_000;
/// A proxy does not say which shard has a key. With this many markers, each of eight shards gets one 99 times in 100.
const MARKERS_BEHIND_A_PROXY: usize = 36;

#[derive(Default)]
pub(super) struct Loss {
    /// Each marker's token, by the key whose hash tag the marker has. In a Cluster the marker moves with that key's
    /// slot.
    tokens: Mutex<HashMap<Key, Vec<u8>>>,
    /// By the server's name.
    runs: Mutex<HashMap<String, Run>>,
}

/// What `INFO` last said of a server's process.
#[derive(Clone)]
struct Run {
    id: String,
    evicted: u64,
}

impl Loss {
    /// Counts and reports whatever `primary` has lost since the last check.
    pub(super) async fn check(
        &self,
        store: &RedisStore,
        primary: &Primary,
        local_state: &LocalState,
    ) -> Result<(), StoreError> {
        let lost = |cause: &str| {
            local_state.losses.fetch_add(1, Relaxed);
            local_state
                .problems
                .uncounted(Reason::StoreLost, format_args!("Redis at {} {cause}", primary.name()));
        };
        let keys = match store.is_sharded() && store.primaries().len() == 1 {
            true => Vec::from_iter((0..MARKERS_BEHIND_A_PROXY).map(Key::id)),
            false => vec![primary.key()],
        };
        // A request may be waiting for this. But with the application's pool each command borrows a connection, so only a few
        // go at once.
        let at_once = if primary.borrows_connections() { 4 } else { MARKERS_BEHIND_A_PROXY };
        for keys in keys.chunks(at_once) {
            let checked = join_all(keys.iter().map(|key| self.check_marker(store, key, &lost))).await;
            if let Some(error) = checked.into_iter().filter_map(Result::err).find(may_pass) {
                return Err(error);
            }
        }

        let Some(facts) = primary.facts().await? else { return Ok(()) };
        let now = Run {
            id: facts.get("run_id").unwrap_or_default().to_owned(),
            evicted: facts.get("evicted_keys").and_then(|text| text.parse().ok()).unwrap_or(0),
        };
        let Some(known) = self.runs.lock().insert(primary.name().to_owned(), now.clone()) else {
            return Ok(());
        };
        // A restart from a snapshot brings the marker back, but not the counts that were written after the snapshot.
        if now.id != known.id && facts.get("aof_enabled") == Some("0") {
            lost("has restarted or failed over, and may lack its latest counts; turn on `appendonly`");
        }
        if now.evicted > known.evicted {
            store.set_evicts();
            let evicted = now.evicted - known.evicted;
            lost(&format!(
                "has evicted {evicted} keys; set maxmemory-policy to noeviction, and raise maxmemory"
            ));
        }
        Ok(())
    }

    async fn check_marker(
        &self,
        store: &RedisStore,
        key: &Key,
        lost: &impl Fn(&str),
    ) -> Result<(), StoreError> {
        let name = identity::redis_key_beside(store.prefix(), key, "marker");
        // Returns whether the marker exists.
        let compare = async || {
            let expected = self.tokens.lock().get(key).cloned();
            let (token,): (Option<Vec<u8>>,) = store.query(key, cmd("MGET").arg(&name)).await?;
            let mut tokens = self.tokens.lock();
            // Another check has had an answer meanwhile, which may be newer than this one.
            if tokens.get(key) != expected.as_ref() {
                return Ok(true);
            }
            if tokens.remove(key).is_some_and(|known| Some(&known) != token.as_ref()) {
                lost("was emptied, or came back without its data; turn on `appendonly`");
            }
            Ok::<_, StoreError>(token.map(|token| tokens.insert(key.clone(), token)).is_some())
        };
        if !compare().await? {
            let token = format!("{:032x}", fastrand::u128(..));
            store.query::<redis::Value>(key, cmd("SET").arg(&name).arg(token).arg("NX")).await?;
            compare().await?;
        }
        Ok(())
    }
}

/// On a Redis that evicts, a counter that was reset looks like one that was evicted, and instances that remember its block
/// would put that back. So a reset leaves this note.
pub(super) async fn note_reset(store: &RedisStore, charge: &Charge) -> Result<(), StoreError> {
    store
        .query(&charge.key, cmd("SET").arg(reset_note(store, charge)).arg(1).arg("PX").arg(RESET_NOTE_MS))
        .await
}

pub(super) async fn was_reset(store: &RedisStore, charge: &Charge) -> Result<bool, StoreError> {
    store.query(&charge.key, cmd("EXISTS").arg(reset_note(store, charge))).await
}

/// Whether the error is temporary, so that asking again later can help. An ACL or a proxy that refuses the marker
/// will go on doing so.
pub(super) fn may_pass(error: &StoreError) -> bool {
    matches!(error.kind(), StoreErrorKind::Connection | StoreErrorKind::Timeout | StoreErrorKind::Overloaded)
}

fn reset_note(store: &RedisStore, charge: &Charge) -> String {
    identity::redis_key_beside(
        store.prefix(),
        &charge.key,
        &format!("reset={}", charge.limit.series().text()),
    )
}
