//! Gives the book its events and the time, and sends its statements to Redis.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::join_all,
    stream::{self, FuturesUnordered},
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::{
    book::{Book, Reply, Statements, timeout_of},
    heartbeat::Heartbeats,
};
use crate::{
    limiter::{
        remote::Remote,
        tasks::{self, Priority, Tasks},
    },
    model::{Charge, Statement, StoreErrorKind, random},
    store::{
        Listener, Operation, Part,
        redis::{Caller, Failure},
    },
};

/// Renewals that are due go together, so that they share script calls. Between half of a timeout and its end, that
/// leaves several tries.
const TICKS_PER_TIMEOUT: u64 = 12;
const LONGEST_TICK_MS: u64 = 250;
const RENEWALS_AT_ONCE: usize = 1024;

pub(crate) struct Holdings {
    /// Identifies this instance among those that wait for a key's slots.
    claimant: u64,
    book: Mutex<Book>,
    pub(crate) heartbeats: Heartbeats,
    remote: Arc<Remote>,
    tasks: Arc<Tasks>,
    tick_ms: AtomicU64,
    /// Tells the renewals that they must come sooner.
    hurry: Notify,
}

impl Holdings {
    pub(crate) fn new(remote: Arc<Remote>, tasks: Arc<Tasks>) -> Self {
        Self {
            claimant: random::unique_id() >> 16,
            book: Mutex::new(Book::new(random::unique_id())),
            heartbeats: Heartbeats::new(remote.clone()),
            remote,
            tasks,

            tick_ms: AtomicU64::new(LONGEST_TICK_MS),
            hurry: Notify::new(),
        }
    }

    /// Notes that the slots of `charge` are being asked for. Gives their holding's id, and the statement to send with
    /// it.
    pub(super) fn ask(self: &Arc<Self>, charge: &Charge, is_waiting: bool) -> (u64, Statement) {
        let now = self.now();
        let (id, mut statement, earlier) = self.book.lock().ask(charge, now);
        self.note_use(timeout_of(&charge.limit));
        self.send(earlier);
        statement.claimant = is_waiting.then_some(self.claimant);
        self.set_horizon(&mut statement, charge, now);
        (id, statement)
    }

    pub(super) fn answered(self: &Arc<Self>, charge: &Charge, id: u64, reply: Reply) {
        let now = self.now();
        if reply == Reply::Refused {
            self.heartbeats.of(&charge.key, |heartbeat| heartbeat.refused(now));
        }
        let statements = self.book.lock().answered(charge, id, reply, now);
        self.send(statements);
    }

    /// Takes the slots of `charge` without Redis, if what this instance holds already `leaves_room`. Gives their
    /// holding's id.
    pub(super) fn give(
        self: &Arc<Self>,
        charge: &Charge,
        leaves_room: impl FnOnce(u64) -> bool,
    ) -> Option<u64> {
        let mut book = self.book.lock();
        let id = leaves_room(book.held(charge.counter)).then(|| book.give(charge, self.now()));
        drop(book);
        self.note_use(timeout_of(&charge.limit));
        id
    }

    pub(super) fn release(self: &Arc<Self>, charge: &Charge, id: u64) {
        let statements = self.book.lock().release(charge, id, self.now());
        self.send(statements);
    }

    /// How many slots this instance holds for whoever makes this `charge`.
    pub(crate) fn held_for(&self, charge: &Charge) -> u64 {
        self.book.lock().held(charge.asker())
    }

    /// Whether this instance's own slots leave no room for `charge`.
    pub(crate) fn fills(&self, charge: &Charge) -> bool {
        self.book.lock().held(charge.counter) + charge.cost > charge.quota().burst()
    }

    /// Whether Redis could have refused `charge` only because another instance's release has not reached it yet.
    pub(crate) fn may_refuse_wrongly(&self, charge: &Charge) -> bool {
        !self.fills(charge) && !self.remote.local_state.last_known.has_failed_slot_retry(charge)
    }

    /// Notes a refusal that has stood for longer than any release takes.
    pub(crate) fn refused_for_certain(&self, charge: &Charge) {
        self.remote.local_state.last_known.note_failed_slot_retry(charge);
    }

    pub(crate) fn holds_any(&self) -> bool {
        self.book.lock().holds_any()
    }

    pub(crate) fn pending(&self) -> usize {
        self.book.lock().pending()
    }

    /// Shortens the timeouts, so that slots which are still held expire soon after the process exits.
    pub(crate) fn prepare_to_leave(&self) {
        // Nothing could renew so short a timeout in step with a manual clock.
        if self.remote.clock.manual_ms().is_none() {
            self.book.lock().prepare_to_leave(self.now());
            self.hurry.notify_one();
        }
    }

    /// Sends the statements that are due, for ever. Rounds overlap, so that a shard that hangs holds up no other's
    /// renewals.
    pub(crate) async fn keep_renewing(self: &Arc<Self>) {
        let mut rounds = FuturesUnordered::new();
        let mut next_round = Instant::now();
        let mut known_losses = 0;
        loop {
            let is_after_gap = tokio::select! {
                biased;
                Some(()) = rounds.next() => continue,
                () = self.heartbeats.gap_ended.notified() => true,
                _ = timeout_at(next_round, self.hurry.notified()) => false,
            };
            let losses = self.remote.local_state.losses();
            if is_after_gap || losses != known_losses {
                self.book.lock().mark_all_pending();
            }
            known_losses = losses;
            next_round = Instant::now() + self.next_tick();
            rounds.push(self.renew_due());
        }
    }

    /// Frees every slot at once, for a process that is cutting off its requests.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    pub(crate) async fn abandon(self: &Arc<Self>) {
        let closing = self.book.lock().abandon(self.now());
        join_all(closing.into_iter().map(|(charge, statement)| self.state(charge, statement))).await;
    }

    fn send(self: &Arc<Self>, statements: Statements) {
        for (charge, statement) in statements {
            // If there are too many tasks, this is dropped unsent, and the next renewal makes up for it.
            let stating = self.state(charge, statement);
            if let Some(ticket) = self.tasks.admit(Priority::Required) {
                let send = async move {
                    stating.await;
                    drop(ticket);
                };
                tasks::start(send, || self.remote.store.runtime());
            }
        }
    }

    /// Sends one statement. The book learns its result even if the future is dropped.
    fn state(
        self: &Arc<Self>,
        charge: Charge,
        mut statement: Statement,
    ) -> impl Future<Output = ()> + Send + use<> {
        let sent = self.now();
        self.set_horizon(&mut statement, &charge, sent);
        Stating { holdings: self.clone(), charge, statement, sent, reply: Reply::NotRun }.run()
    }

    fn set_horizon(&self, statement: &mut Statement, charge: &Charge, now: u64) {
        let horizon =
            self.heartbeats.of(&charge.key, |heartbeat| heartbeat.horizon(timeout_of(&charge.limit), now));
        statement.horizon = horizon.flatten().unwrap_or(statement.horizon);
    }

    pub(crate) async fn renew_due(self: &Arc<Self>) {
        let due = self.book.lock().due(self.now());
        let renew = |counter| {
            let statements = self.book.lock().renew(counter, self.now());
            join_all(statements.into_iter().map(|(charge, statement)| self.state(charge, statement)))
        };
        stream::iter(due).map(renew).buffer_unordered(RENEWALS_AT_ONCE).count().await;
    }

    fn note_use(&self, timeout: u64) {
        self.heartbeats.start();
        if timeout / TICKS_PER_TIMEOUT < self.tick_ms.load(Relaxed) {
            self.tick_ms.store(timeout / TICKS_PER_TIMEOUT, Relaxed);
            self.hurry.notify_one();
        }
    }

    fn next_tick(&self) -> Duration {
        let shortest = self.book.lock().shortest_timeout(self.now());
        let tick =
            shortest.map_or(LONGEST_TICK_MS, |timeout| LONGEST_TICK_MS.min(timeout / TICKS_PER_TIMEOUT));
        Duration::from_millis(tick.min(self.tick_ms.load(Relaxed)))
    }

    fn now(&self) -> u64 {
        self.remote.clock.steady_ms()
    }
}

/// A statement on its way.
struct Stating {
    holdings: Arc<Holdings>,
    charge: Charge,
    statement: Statement,
    sent: u64,
    /// What a drop would mean now.
    reply: Reply,
}

impl Stating {
    async fn run(mut self) {
        let part = Part::stating(self.charge.clone(), self.statement);
        self.reply = Reply::MayHaveRun;
        self.reply = match self.holdings.remote.run(Operation::Restate, part, Caller::Background).await {
            Ok(_) => Reply::Done,
            // Trying again would not help.
            Err(Failure::NotRun(error)) if error.kind() == StoreErrorKind::BadKey => Reply::Refused,
            Err(failure) if failure.may_have_run() => Reply::MayHaveRun,
            Err(_) => Reply::NotRun,
        };
    }
}

impl Drop for Stating {
    fn drop(&mut self) {
        self.holdings.book.lock().stated(&self.charge, &self.statement, self.reply, self.sent);
    }
}
