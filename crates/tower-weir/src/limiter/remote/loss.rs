//! Notices a Redis that has lost data, which would otherwise refill every quota in silence.
//!
//! Each primary holds a marker that never expires. It has a random token, because the first instance to find it gone
//! puts a new one in its place, and the others must notice too.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::{Cmd, cmd};

use super::local_state::LocalState;
use crate::{
    model::{Key, StoreError, identity},
    observe::Reason,
    store::redis::{Facts, Primary, RedisStore, Replies},
};

/// A proxy does not say which shard has a key. With this many markers, each of eight shards gets one 99 times in 100.
const MARKERS_BEHIND_A_PROXY: usize = 36;

type Token = Vec<u8>;

pub(crate) struct Loss {
    store: Arc<RedisStore>,
    local_state: Arc<LocalState>,
    /// Each marker's token, by the key whose hash tag the marker has. In a Cluster the marker moves with that key's
    /// slot.
    tokens: Mutex<HashMap<Key, Token>>,
    /// By the server's name.
    runs: Mutex<HashMap<String, Run>>,
}

/// What `INFO` last said of a server's process.
#[derive(Clone)]
struct Run {
    id: String,
    evicted: u64,
}

/// A check whose commands are on their way.
pub(crate) struct Check {
    markers: Vec<MarkerRead>,
    has_info: bool,
}

struct MarkerRead {
    key: Key,
    /// The token that was known when the read began.
    expected: Option<Token>,
}

impl Loss {
    pub(super) fn new(store: Arc<RedisStore>, local_state: Arc<LocalState>) -> Self {
        Self { store, local_state, tokens: Mutex::default(), runs: Mutex::default() }
    }

    /// Counts and reports whatever `primary` has lost since the last check.
    pub(super) async fn check(&self, primary: &Primary) -> Result<(), StoreError> {
        let mut commands = Vec::new();
        let check = self.start_check(primary, &mut commands);
        let mut replies = primary.query_all(commands).await?;
        self.finish_check(primary, check, &mut replies).await
    }

    /// Adds a check's commands to a pipeline.
    pub(crate) fn start_check(&self, primary: &Primary, commands: &mut Vec<Cmd>) -> Check {
        let is_behind_a_proxy = self.store.is_sharded() && self.store.primaries().len() == 1;
        let keys = match is_behind_a_proxy {
            true => Vec::from_iter((0..MARKERS_BEHIND_A_PROXY).map(Key::id)),
            false => vec![primary.key()],
        };
        commands.extend(keys.iter().map(|key| self.read_command(key)));
        let has_info = primary.answers_info();
        if has_info {
            commands.push(cmd("INFO"));
        }
        Check { markers: keys.into_iter().map(|key| self.start_read(key)).collect(), has_info }
    }

    /// Takes in the replies to those commands, and writes the markers that are missing.
    pub(crate) async fn finish_check(
        &self,
        primary: &Primary,
        check: Check,
        replies: &mut Replies,
    ) -> Result<(), StoreError> {
        let mut missing = Vec::new();
        for read in check.markers {
            if !replies.take().is_some_and(|(token,)| self.finish_read(primary, &read, token)) {
                missing.push(read.key);
            }
        }
        if check.has_info
            && let Some(text) = replies.take()
        {
            self.compare_runs(primary, &Facts(text));
        }

        // A request may be waiting for this. But with the application's pool each command borrows a connection, so only
        // a few go at once.
        let at_once = if primary.borrows_connections() { 4 } else { MARKERS_BEHIND_A_PROXY };
        for keys in missing.chunks(at_once) {
            let results = join_all(keys.iter().map(|key| self.write_marker(primary, key))).await;
            let mut errors = results.into_iter().filter_map(Result::err);
            if let Some(error) = errors.find(|error| error.kind().is_temporary()) {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Writes the marker unless it exists. Unlike a pipeline, this follows a Cluster's redirections.
    async fn write_marker(&self, primary: &Primary, key: &Key) -> Result<(), StoreError> {
        let exists = async || {
            let read = self.start_read(key.clone());
            let (token,) = self.store.query(key, &self.read_command(key)).await?;
            Ok::<_, StoreError>(self.finish_read(primary, &read, token))
        };
        if !exists().await? {
            let token = format!("{:032x}", fastrand::u128(..));
            self.store
                .query::<redis::Value>(key, cmd("SET").arg(self.name(key)).arg(token).arg("NX"))
                .await?;
            exists().await?;
        }
        Ok(())
    }

    fn start_read(&self, key: Key) -> MarkerRead {
        MarkerRead { expected: self.tokens.lock().get(&key).cloned(), key }
    }

    /// Compares the `token` with the known one, and returns whether the marker exists.
    fn finish_read(&self, primary: &Primary, read: &MarkerRead, token: Option<Token>) -> bool {
        let mut tokens = self.tokens.lock();
        // Another check has had an answer meanwhile, which may be newer than this one.
        if tokens.get(&read.key) != read.expected.as_ref() {
            return true;
        }
        if read.expected.is_some() && read.expected != token {
            self.report(primary, "was emptied, or came back without its data; turn on `appendonly`");
        }
        let exists = token.is_some();
        match token {
            Some(token) => tokens.insert(read.key.clone(), token),
            None => tokens.remove(&read.key),
        };
        exists
    }

    fn compare_runs(&self, primary: &Primary, facts: &Facts) {
        let run = Run {
            id: facts.get("run_id").unwrap_or_default().to_owned(),
            evicted: facts.get("evicted_keys").and_then(|text| text.parse().ok()).unwrap_or(0),
        };
        let Some(known) = self.runs.lock().insert(primary.name().to_owned(), run.clone()) else { return };
        // A restart from a snapshot brings the marker back, but not the counts that were written after the snapshot.
        if run.id != known.id && facts.get("aof_enabled") == Some("0") {
            let cause = "has restarted or failed over, and may lack its latest counts; turn on `appendonly`";
            self.report(primary, cause);
        }
        if let evicted @ 1.. = run.evicted.saturating_sub(known.evicted) {
            self.store.set_evicts();
            let fix = "set maxmemory-policy to noeviction, and raise maxmemory";
            self.report(primary, &format!("has evicted {evicted} keys; {fix}"));
        }
    }

    fn report(&self, primary: &Primary, cause: &str) {
        self.local_state.losses.fetch_add(1, Relaxed);
        let detail = format_args!("Redis at {} {cause}", primary.name());
        self.local_state.problems.uncounted(Reason::StoreLost, detail);
    }

    fn read_command(&self, key: &Key) -> Cmd {
        cmd("MGET").arg(self.name(key)).take()
    }

    fn name(&self, key: &Key) -> String {
        identity::redis_key_beside(self.store.prefix(), key, "marker")
    }
}
