//! The log in Redis of recent unblocks and resets, which every instance polls.
//!
//! Without it, an instance would go on refusing a key that was reset once an outage began. It also could not tell a block
//! that was lifted from one that Redis has lost.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{Cmd, cmd};

use super::local_state::LocalState;
use crate::{
    limiter::tasks,
    model::{Charge, Key, StoreError, identity},
    store::{
        AnswerTime, Operation,
        redis::{Caller, RedisStore, Replies},
    },
};

/// The log itself holds a few hundred lines.
const MAX_REMEMBERED: usize = 4096;

pub(crate) struct Lifts {
    store: Arc<RedisStore>,
    local_state: Arc<LocalState>,
    seen: Mutex<Seen>,
    /// The number of the last read that has finished. The lock lets many callers share one read.
    reading: tokio::sync::Mutex<u64>,
    reads_begun: AtomicU64,
}

#[derive(Default)]
struct Seen {
    newest_line: String,
    /// When each key was last lifted under a limit's stored name, by Redis's clock.
    by_name: HashMap<(Key, String), u64>,
}

/// A read of the log that is on its way.
pub(crate) struct LiftsPoll {
    asked_at: u64,
    asks_if_it_exists: bool,
}

impl Lifts {
    pub(super) fn new(store: Arc<RedisStore>, local_state: Arc<LocalState>) -> Self {
        Self {
            store,
            local_state,
            seen: Mutex::default(),
            reading: tokio::sync::Mutex::new(0),
            reads_begun: AtomicU64::new(0),
        }
    }

    /// Tells the other instances that a counter's block was lifted, and whether its usage was reset too.
    pub(crate) async fn add(&self, charge: &Charge, is_reset: bool) -> Result<(), StoreError> {
        let kind = if is_reset { "reset" } else { "unblock" };
        let entry = format!("{kind} {} {}", charge.key, charge.limit.series().text());
        let asked_at = self.now();
        let (now, news) = self.store.query(&Key::global(), &self.command(&entry)).await?;
        self.take_in(asked_at, now, news);
        // This instance has acted on its own line already.
        let line = format!("{now} {entry}\n");
        let mut seen = self.seen.lock();
        Line::parse(&line).inspect(|line| seen.remember(line));
        seen.newest_line = line;
        Ok(())
    }

    /// Takes in the lines that have been added by now.
    pub(crate) async fn read(&self) -> Result<(), StoreError> {
        let begun_before = self.reads_begun.load(Relaxed);
        let mut last_finished = self.reading.lock().await;
        if *last_finished > begun_before {
            return Ok(());
        }
        let number = self.reads_begun.fetch_add(1, Relaxed) + 1;
        let asked_at = self.now();
        let result = self.store.query(&Key::global(), &self.command("")).await;
        // Those who have waited for this read would fail in the same way, one after another.
        *last_finished = number;
        result.map(|(now, news)| self.take_in(asked_at, now, news))
    }

    /// Adds a read to a pipeline. Until there is a log, it only asks whether there is one, which costs Redis less.
    pub(crate) fn start_poll(&self, commands: &mut Vec<Cmd>) -> LiftsPoll {
        let asks_if_it_exists = self.seen.lock().newest_line.is_empty();
        commands.push(if asks_if_it_exists {
            cmd("EXISTS").arg(self.name()).take()
        } else {
            self.command("")
        });
        LiftsPoll { asked_at: self.now(), asks_if_it_exists }
    }

    pub(crate) async fn finish_poll(&self, poll: &LiftsPoll, replies: &mut Replies) {
        if poll.asks_if_it_exists {
            if replies.take() == Some(true) {
                // The next poll tries again.
                let _ = self.read().await;
            }
        } else if let Some((now, news)) = replies.take() {
            self.take_in(poll.asked_at, now, news);
        }
    }

    /// When a key was last unblocked or reset under the limit of this `name`, by Redis's clock.
    pub(crate) fn lifted_at(&self, name: &str, key: &Key) -> Option<u64> {
        self.seen.lock().by_name.get(&(key.clone(), identity::stored_name(name))).copied()
    }

    fn now(&self) -> u64 {
        self.local_state.clock.steady_ms()
    }

    fn name(&self) -> String {
        identity::redis_key_beside(self.store.prefix(), &Key::global(), "lifts")
    }

    fn command(&self, entry: &str) -> Cmd {
        let now = self.local_state.clock.supplied_ms().map_or(-1, |now| now as i64);
        cmd("EVAL")
            .arg(weir_lua::LIFTS)
            .arg(1)
            .arg(self.name())
            .arg(now)
            .arg(&self.seen.lock().newest_line)
            .arg(entry)
            .take()
    }

    /// `now` is Redis's time. Two reads at once can bring the same line, so a line that has been seen is skipped.
    fn take_in(&self, asked_at: u64, now: u64, news: String) {
        let answered_at = self.now();
        let mut seen = self.seen.lock();
        let lines = news.split_inclusive('\n').take_while(|line| *line != seen.newest_line);
        let lines = Vec::from_iter(lines.filter_map(Line::parse));
        if let Some(newest) = lines.first() {
            seen.newest_line = newest.text.to_owned();
        }
        lines.iter().rev().for_each(|line| seen.remember(line));
        drop(seen);

        for Line { at, is_reset, key, series, .. } in lines {
            let age = now.saturating_sub(at);
            // Each clock rounds down to a millisecond.
            let time = AnswerTime {
                earliest: asked_at.saturating_sub(age + 1),
                latest: (answered_at + 1).saturating_sub(age),
            };
            if let Some(charge) =
                self.local_state.note_lift(identity::counter_id(series, &key), is_reset, time)
            {
                self.read_again(charge);
            }
        }
    }

    /// The key may have been used again in the very moment of its reset.
    fn read_again(&self, charge: Charge) {
        let store = self.store.clone();
        let peek = async move {
            let _ = store
                .run(Operation::Peek, [charge.into()].into(), store.deadline(), Caller::Background)
                .await;
        };
        tasks::start(peek, || self.store.runtime());
    }
}

impl Seen {
    fn remember(&mut self, line: &Line<'_>) {
        if self.by_name.len() >= MAX_REMEMBERED {
            self.by_name.clear();
        }
        let name = line.series.split(':').next().unwrap_or_default();
        self.by_name.insert((line.key.clone(), name.to_owned()), line.at);
    }
}

/// One line of the log, such as `1767225600000 reset id:acme tokens:bill`.
struct Line<'a> {
    text: &'a str,
    at: u64,
    is_reset: bool,
    key: Key,
    series: &'a str,
}

impl<'a> Line<'a> {
    /// The oldest line can be cut short, and then has no line end.
    fn parse(text: &'a str) -> Option<Self> {
        let mut words = text.strip_suffix('\n')?.split(' ');
        let at = words.next()?.parse().ok()?;
        let is_reset = words.next()? == "reset";
        let key = Key::from_stored(words.next()?).ok()?;
        Some(Self { text, at, is_reset, key, series: words.next()? })
    }
}
