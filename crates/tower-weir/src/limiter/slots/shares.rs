//! The slots that this instance holds in Redis. It states them with each acquire and release, and renews them.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use crate::{
    limiter::{
        outbox::{self, Outbox, Priority},
        remote::Remote,
    },
    model::{Charge, CounterId, Share, Statement},
    store::{
        Operation,
        redis::{Background, Caller},
    },
};

/// Renewals that are due go together, so that they share script calls. Between half of a timeout and its end, that
/// leaves several tries.
const TICKS_PER_TIMEOUT: u32 = 12;
const RENEWALS_AT_ONCE: usize = 1024;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Shares {
    instance: u64,
    book: Mutex<Book>,
    remote: Arc<Remote>,
    outbox: Arc<Outbox>,
    renewer: Background,
    /// Tells the renewer that it must tick faster.
    hurry: Arc<Notify>,
}

struct Book {
    entries: HashMap<CounterId, Entry>,
    sequence: u64,
    shortest_timeout: Duration,
}

struct Entry {
    share: Share,
    /// Names the counter and its limit.
    charge: Charge,
    renew_at: u64,
}

/// What has become of slots that were asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Granted,
    Refused,
    /// No answer came, so Redis may count them.
    Unanswered,
    Released,
}

impl Shares {
    pub(crate) fn new(remote: Arc<Remote>, outbox: Arc<Outbox>) -> Self {
        let book =
            Book { entries: HashMap::default(), sequence: 0, shortest_timeout: Duration::from_secs(3600) };
        let instance = RandomState::new().hash_one(0);
        Self {
            instance,
            book: Mutex::new(book),
            remote,
            outbox,
            renewer: Background::default(),
            hurry: Arc::default(),
        }
    }

    /// Notes that the slots of `charge` are being asked for, and gives the statement to send with it.
    pub(crate) fn ask(self: &Arc<Self>, charge: &Charge) -> Statement {
        // Without a runtime the acquire fails too, and says why.
        let _ = self.renewer.ensure(|| keep_renewing(Arc::downgrade(self), self.hurry.clone()));
        let mut book = self.book.lock();
        if slot_timeout(charge) < book.shortest_timeout {
            book.shortest_timeout = slot_timeout(charge);
            self.hurry.notify_one();
        }
        let sequence = book.next_sequence();
        let new =
            || Entry { share: Share::default(), charge: charge.clone(), renew_at: self.next_renewal(charge) };
        let share = &mut book.entries.entry(charge.counter).or_insert_with(new).share;
        let statement = share.statement(self.instance, sequence);
        share.ask(charge.cost);
        statement
    }

    /// Notes the `change`, and tells Redis if that frees slots there.
    pub(super) fn note(&self, charge: &Charge, change: Change) {
        let mut book = self.book.lock();
        let sequence = book.next_sequence();
        let Some(Entry { share, .. }) = book.entries.get_mut(&charge.counter) else {
            debug_assert!(false, "an entry stays for as long as any of its slots is asked for or held");
            return;
        };
        match change {
            Change::Released => share.release(charge.cost),
            _ => share.answer(charge.cost, change == Change::Granted),
        }
        let statement = share.statement(self.instance, sequence);
        if share.is_empty() {
            book.entries.remove(&charge.counter);
        }
        drop(book);
        if matches!(change, Change::Released | Change::Unanswered) {
            self.free(stating(charge, statement));
        }
    }

    /// A statement can be sent any number of times. If none arrives, the slots expire.
    fn free(&self, charge: Charge) {
        let Some(mut ticket) = self.outbox.admit(Priority::Owed) else { return };
        let remote = self.remote.clone();
        let send = async move {
            let expires = std::time::Instant::now() + slot_timeout(&charge);
            while remote.run(Operation::Restate, &charge, Caller::Background).await.is_err()
                && std::time::Instant::now() < expires
            {
                ticket.back_off(RETRY_INTERVAL).await;
            }
        };
        outbox::start(send, || self.remote.store.runtime());
    }

    async fn renew_due(&self) {
        let now = self.remote.clock.steady_ms();
        let due = Vec::from_iter(
            self.book.lock().entries.iter().filter(|(_, entry)| entry.renew_at <= now).map(|(id, _)| *id),
        );
        stream::iter(due).for_each_concurrent(RENEWALS_AT_ONCE, |counter| self.renew(counter)).await;
    }

    async fn renew(&self, counter: CounterId) {
        let charge = {
            let mut book = self.book.lock();
            let sequence = book.next_sequence();
            let Some(entry) = book.entries.get(&counter) else { return };
            stating(&entry.charge, entry.share.statement(self.instance, sequence))
        };
        let renew_at = self.next_renewal(&charge);
        match self.remote.run(Operation::Restate, &charge, Caller::Background).await {
            Ok(_) => {
                _ = self.book.lock().entries.entry(counter).and_modify(|entry| entry.renew_at = renew_at)
            }
            Err(failure) => _ = self.remote.report(failure),
        }
    }

    fn next_renewal(&self, charge: &Charge) -> u64 {
        self.remote.clock.steady_ms() + slot_timeout(charge).as_millis() as u64 / 2
    }
}

impl Book {
    fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }
}

/// Runs until the limiter is gone.
async fn keep_renewing(shares: Weak<Shares>, hurry: Arc<Notify>) {
    while let Some(shares) = shares.upgrade() {
        shares.renew_due().await;
        let tick = shares.book.lock().shortest_timeout / TICKS_PER_TIMEOUT;
        drop(shares);
        let _ = timeout(tick, hurry.notified()).await;
    }
}

fn slot_timeout(charge: &Charge) -> Duration {
    Duration::from_millis(charge.limit.bounds().slot_timeout_ms.into())
}

fn stating(charge: &Charge, statement: Statement) -> Charge {
    Charge { statement: Some(Box::new(statement)), ..charge.clone() }
}
