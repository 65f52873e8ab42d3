//! Gives the book its events and the time, and sends its statements to Redis.

use std::{
    sync::{
        Arc, Weak,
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
    time::{Instant, sleep, timeout_at},
};

use super::{
    book::{Book, Reply, Statements, timeout_of},
    heartbeat::Watch,
};
use crate::{
    limiter::{
        outbox::{self, Outbox, Priority},
        remote::Remote,
    },
    model::{Charge, CounterId, Statement, StoreErrorKind, random},
    store::{
        Operation,
        redis::{Caller, Failure, Periodic},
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
    refusals: Mutex<Refusals>,
    watch: Arc<Watch>,
    remote: Arc<Remote>,
    outbox: Arc<Outbox>,
    renewer: Periodic,
    tick_ms: AtomicU64,
    /// Tells the renewer that it must tick faster.
    hurry: Arc<Notify>,
}

impl Holdings {
    pub(crate) fn new(remote: Arc<Remote>, outbox: Arc<Outbox>) -> Self {
        Self {
            claimant: random::unique_id() >> 16,
            book: Mutex::new(Book::new(random::unique_id())),
            refusals: Mutex::new(Refusals::new()),
            watch: Watch::start(remote.clone()),
            remote,
            outbox,
            renewer: Periodic::default(),
            tick_ms: AtomicU64::new(LONGEST_TICK_MS),
            hurry: Arc::default(),
        }
    }

    /// Notes that the slots of `charge` are being asked for. Gives their holding's id, and the statement to send with
    /// it.
    pub(super) fn ask(self: &Arc<Self>, charge: &Charge) -> (u64, Statement) {
        let now = self.now();
        let (id, mut statement, earlier) = self.book.lock().ask(charge, now);
        self.keep_renewing(timeout_of(&charge.limit));
        self.send(earlier);
        statement.claimant = charge.is_waiting.then_some(self.claimant);
        self.set_horizon(&mut statement, charge, now);
        (id, statement)
    }

    pub(super) fn answered(self: &Arc<Self>, charge: &Charge, id: u64, reply: Reply) {
        let now = self.now();
        if reply == Reply::Refused {
            self.watch.heartbeat_of(&charge.key, |heartbeat| heartbeat.refused(now));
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
        self.keep_renewing(timeout_of(&charge.limit));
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
        !self.fills(charge) && !self.refusals.lock().has(charge.asker(), self.now())
    }

    /// Notes a refusal that has stood for longer than any release takes.
    pub(crate) fn refused_for_certain(&self, charge: &Charge) {
        self.refusals.lock().note(charge.asker(), self.now());
    }

    pub(crate) fn pending(&self) -> usize {
        self.book.lock().pending()
    }

    /// Sends every pending statement, for up to one timeout. Slots that are still held then expire soon after the
    /// process exits.
    pub(crate) async fn flush(self: &Arc<Self>) {
        // Nothing could renew so short a timeout in step with a manual clock.
        if self.remote.clock.manual_ms().is_none() {
            self.book.lock().prepare_to_leave(self.now());
            self.hurry.notify_one();
        }
        let deadline = self.remote.store.deadline();
        while self.pending() > 0 && Instant::now() < deadline {
            if timeout_at(deadline, self.clone().renew_due()).await.is_ok() && self.pending() > 0 {
                sleep(Duration::from_millis(2)).await;
            }
        }
    }

    /// Frees every slot at once, for a process that is cutting off its requests.
    #[cfg_attr(not(feature = "toml"), allow(dead_code))]
    pub(crate) async fn abandon(self: &Arc<Self>) {
        let closing = self.book.lock().abandon(self.now());
        join_all(closing.into_iter().map(|charge| self.state(charge))).await;
    }

    fn send(self: &Arc<Self>, statements: Statements) {
        for charge in statements {
            // If the outbox is full, this is dropped unsent, and the renewer makes up for it.
            let stating = self.state(charge);
            if let Some(ticket) = self.outbox.admit(Priority::Required) {
                let send = async move {
                    stating.await;
                    drop(ticket);
                };
                outbox::start(send, || self.remote.store.runtime());
            }
        }
    }

    /// Sends one statement. The book learns its result even if the future is dropped.
    fn state(self: &Arc<Self>, mut charge: Charge) -> impl Future<Output = ()> + Send + use<> {
        let sent = self.now();
        if let Some(mut statement) = charge.statement.take() {
            self.set_horizon(&mut statement, &charge, sent);
            charge.statement = Some(statement);
        }
        Stating { holdings: self.clone(), charge, sent, reply: Reply::NotRun }.run()
    }

    fn set_horizon(&self, statement: &mut Statement, charge: &Charge, now: u64) {
        let horizon = self
            .watch
            .heartbeat_of(&charge.key, |heartbeat| heartbeat.horizon(timeout_of(&charge.limit), now));
        statement.horizon = horizon.flatten().unwrap_or(statement.horizon);
    }

    async fn renew_due(self: Arc<Self>) {
        let due = self.book.lock().due(self.now());
        let renew = |counter| {
            let statements = self.book.lock().renew(counter, self.now());
            join_all(statements.into_iter().map(|charge| self.state(charge)))
        };
        stream::iter(due).map(renew).buffer_unordered(RENEWALS_AT_ONCE).count().await;
    }

    fn keep_renewing(self: &Arc<Self>, timeout: u64) {
        self.watch.keep_running();
        let run = || renew(Arc::downgrade(self), self.watch.clone(), self.hurry.clone());
        self.renewer.ensure(&self.remote.store, run);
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
    sent: u64,
    /// What a drop would mean now.
    reply: Reply,
}

impl Stating {
    async fn run(mut self) {
        self.reply = Reply::MayHaveRun;
        self.reply =
            match self.holdings.remote.run(Operation::Restate, &self.charge, Caller::Background).await {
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
        self.holdings.book.lock().stated(&self.charge, self.reply, self.sent);
    }
}

/// Runs until the limiter is gone. Rounds overlap, so that a shard that hangs holds up no other's renewals.
async fn renew(holdings: Weak<Holdings>, watch: Arc<Watch>, hurry: Arc<Notify>) {
    let mut rounds = FuturesUnordered::new();
    let mut next = Instant::now();
    let mut losses = 0;
    loop {
        let is_after_gap = tokio::select! {
            biased;
            Some(()) = rounds.next() => continue,
            () = watch.gap.notified() => true,
            _ = timeout_at(next, hurry.notified()) => false,
        };
        let Some(holdings) = holdings.upgrade() else { return };
        let known = std::mem::replace(&mut losses, holdings.remote.local_state().losses());
        if is_after_gap || known != losses {
            holdings.book.lock().mark_all_pending();
        }
        next = Instant::now() + holdings.next_tick();
        rounds.push(holdings.renew_due());
    }
}

/// After a retry fails, that key is not retried for this long, so a flood causes no extra Redis calls. It is under a
/// second, so a client that obeys `Retry-After` gets a retry again.
const KEPT_MS: u64 = 900;
/// A key that another pushes out only costs a few more calls.
const PLACES: usize = 1024;

pub(super) struct Refusals(Box<[Option<(CounterId, u64)>]>);

impl Refusals {
    pub(super) fn new() -> Self {
        Self(vec![None; PLACES].into())
    }

    pub(super) fn note(&mut self, counter: CounterId, now: u64) {
        self.0[counter.shard(PLACES)] = Some((counter, now + KEPT_MS));
    }

    pub(super) fn has(&self, counter: CounterId, now: u64) -> bool {
        self.0[counter.shard(PLACES)].is_some_and(|(known, until)| known == counter && now < until)
    }
}
