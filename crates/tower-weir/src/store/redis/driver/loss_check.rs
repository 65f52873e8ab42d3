//! One check of whether a server has lost data, which would otherwise refill every quota in silence.

use redis::{Cmd, cmd};

use super::shared::Shared;
use crate::{
    model::Key,
    store::{
        Loss,
        redis::{
            connect::facts::{Facts, Info},
            options::Options,
            replies::Replies,
        },
    },
};

/// A proxy does not say which shard has a key. With this many markers, each of eight shards gets one 99 times in 100.
const MARKERS_BEHIND_A_PROXY: usize = 36;

/// A check whose commands are on their way.
pub(crate) struct LossCheck<'a> {
    server: &'a Shared,
    markers: Vec<Key>,
    has_info: bool,
    started_at: u64,
}

impl<'a> LossCheck<'a> {
    pub(crate) fn start(server: &'a Shared, raise: bool, commands: &mut Vec<Cmd>) -> Self {
        let Options { prefix, clock, markers: known, .. } = &*server.options;
        let markers = match server.options.hides_shards() {
            true => Vec::from_iter((0..MARKERS_BEHIND_A_PROXY).map(Key::id)),
            false => vec![server.probe_key.lock().clone()],
        };
        commands.extend(markers.iter().map(|key| known.command(prefix, key, raise, clock.wall_ms())));
        let has_info = *server.info.lock() == Info::Answered;
        if has_info {
            commands.push(cmd("INFO"));
        }
        Self { server, markers, has_info, started_at: clock.steady_ms() }
    }

    /// Takes in the replies, and reports any loss. Returns whether a marker could be read.
    pub(crate) fn finish(self, replies: &mut Replies) -> bool {
        let known = &self.server.options.markers;
        let read =
            Vec::from_iter(self.markers.iter().filter_map(|key| Some((key, replies.take::<String>()?))));
        let lost = read.iter().filter_map(|(key, reply)| known.note_marker(key, reply, self.started_at));
        if let Some(whole_at) = lost.min() {
            let cause = "was emptied, or came back without its latest data; turn on `appendonly`, and keep replicas close";
            self.report(cause, false, whole_at);
        }

        let facts = self.has_info.then(|| replies.take().map(Facts)).flatten();
        if let Some(count) = facts.and_then(|facts| facts.get("evicted_keys")?.parse().ok())
            && let Some((evicted, whole_at)) = known.note_evictions(&self.server.name, count, self.started_at)
        {
            let fix = "set maxmemory-policy to noeviction, and raise maxmemory";
            self.report(&format!("has evicted {evicted} keys; {fix}"), true, whole_at);
        }
        !read.is_empty()
    }

    fn report(&self, cause: &str, is_eviction: bool, whole_at: u64) {
        let cause = format!("Redis at {} {cause}", self.server.name);
        let holds = self.server.holds.lock().clone();
        self.server.options.listener.on_loss(&Loss { is_eviction, whole_at, may_affect: &*holds }, &cause);
    }
}
