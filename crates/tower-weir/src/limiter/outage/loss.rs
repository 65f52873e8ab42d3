//! Notices a Redis that has lost data, which would otherwise refill every quota in silence.
//!
//! Each primary holds a marker that never expires. It has a random token, because the first instance to find it gone
//! puts a new one in its place, and the others must notice too.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::cmd;

use super::standing::Standing;
use crate::{
    model::{Charge, Key, StoreError, StoreErrorKind, identity},
    observe::Reason,
    store::redis::{Primary, RedisStore},
};

/// Long enough for every instance to have checked its blocks.
const RESET_NOTE_MS: u64 = 120_000;

#[derive(Default)]
pub(super) struct Loss {
    /// By the key that a marker stands beside, as in a Cluster it moves with that key's slot.
    tokens: Mutex<HashMap<Key, Vec<u8>>>,
    /// `evicted_keys`, by the server's name.
    evictions: Mutex<HashMap<String, u64>>,
}

impl Loss {
    /// Counts and reports whatever `primary` has lost since the last look.
    pub(super) async fn check(
        &self,
        store: &RedisStore,
        primary: &Primary,
        standing: &Standing,
    ) -> Result<(), StoreError> {
        let lost = |cause: std::fmt::Arguments<'_>| {
            standing.losses.fetch_add(1, Relaxed);
            standing
                .problems
                .uncounted(Reason::StoreLost, format_args!("Redis at {} {cause}", primary.name()));
        };
        let key = primary.key();
        let name = identity::redis_key_beside(store.prefix(), &key, "marker");
        let read = async || {
            store.query::<(Option<Vec<u8>>,)>(&key, cmd("MGET").arg(&name)).await.map(|(token,)| token)
        };
        let note = |token: Option<Vec<u8>>| {
            let mut tokens = self.tokens.lock();
            if tokens.remove(&key).is_some_and(|known| Some(&known) != token.as_ref()) {
                lost(format_args!("was emptied, or came back without its data; turn on `appendonly`"));
            }
            token.map(|token| tokens.insert(key.clone(), token)).is_some()
        };
        if !note(read().await?) {
            let token = format!("{:032x}", fastrand::u128(..));
            store.query::<redis::Value>(&key, cmd("SET").arg(&name).arg(token).arg("NX")).await?;
            note(read().await?);
        }

        let evicted = primary.facts("stats").await?.and_then(|facts| facts.get("evicted_keys")?.parse().ok());
        if let Some(evicted) = evicted
            && let Some(known) = self.evictions.lock().insert(primary.name().to_owned(), evicted)
            && evicted > known
        {
            store.set_evicts();
            lost(format_args!(
                "has evicted {} keys; set maxmemory-policy to noeviction, and raise maxmemory",
                evicted - known
            ));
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

/// Whether asking again later may tell more. An ACL or a proxy that refuses the marker will go on doing so.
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
