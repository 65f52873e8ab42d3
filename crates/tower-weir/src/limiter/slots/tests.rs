//! Seeded schedules of late, lost and overtaken calls, between three books and a model of the script.

use fastrand::Rng;

use super::{
    book::{Book, Reply, Statements},
    heartbeat::{BEAT_MS, Heartbeat},
};
use crate::{Charge, Key, Limit, Quota, model::Statement};

const LIMIT: u64 = 3;
const TIMEOUT: u64 = 15_000;

struct Call {
    book: usize,
    charge: Charge,
    statement: Statement,
    /// For an acquire, its holding's id.
    asks: Option<u64>,
    /// What Redis has answered, once it has run the call.
    reply: Option<Reply>,
    is_awaited: bool,
}

struct World {
    books: [Book; 3],
    calls: Vec<Call>,
    /// By the holding's id: its sequence number, its releases and its slots.
    redis: std::collections::HashMap<u64, (u64, u64, u64)>,
    /// Each request in flight: its book, its holding, and whether Redis granted it.
    held: Vec<(usize, u64, bool)>,
    charge: Charge,
    now: u64,
}

impl World {
    fn send(&mut self, book: usize, statements: Statements) {
        let call =
            |(charge, statement)| Call { book, charge, statement, asks: None, reply: None, is_awaited: true };
        self.calls.extend(statements.into_iter().map(call));
    }

    fn ask(&mut self, book: usize) {
        let (id, statement, earlier) = self.books[book].ask(&self.charge, self.now);
        self.send(book, earlier);
        let charge = self.charge.clone();
        self.calls.push(Call { book, charge, statement, asks: Some(id), reply: None, is_awaited: true });
    }

    fn renew(&mut self) {
        for book in 0..3 {
            let statements = self.books[book].renew(self.charge.counter, self.now);
            self.send(book, statements);
        }
    }

    fn taken(&self) -> u64 {
        self.redis.values().map(|holding| holding.2).sum()
    }

    fn run(&mut self, index: usize) {
        let Statement { holding, sequence, released, min_held, max_held, .. } = self.calls[index].statement;
        let before = self.redis.get(&holding).copied();
        let mut stored = before.unwrap_or((0, released, 0));
        if sequence > stored.0 {
            let change = (released.wrapping_sub(stored.1) << 16) as i64 >> 16;
            stored = (sequence, released, stored.2.saturating_add_signed(-change).clamp(min_held, max_held));
        }
        let asks = self.calls[index].asks.is_some();
        let others = self.taken() - before.map_or(0, |before| before.2);
        let is_refused = asks && (others + stored.2 >= LIMIT || stored.0 == Statement::CLOSING);
        if !is_refused {
            self.redis.insert(holding, (stored.0, stored.1, stored.2 + u64::from(asks)));
        }
        self.calls[index].reply = Some(if is_refused { Reply::Refused } else { Reply::Done });
    }

    fn answer(&mut self, index: usize, reply: Reply) {
        let Call { book, asks, .. } = self.calls[index];
        if !std::mem::take(&mut self.calls[index].is_awaited) {
            return;
        }
        let Some(id) = asks else {
            return self.books[book].stated(
                &self.calls[index].charge,
                &self.calls[index].statement,
                reply,
                self.now,
            );
        };
        let statements = self.books[book].answered(&self.charge, id, reply, self.now);
        self.send(book, statements);
        self.held.extend((reply == Reply::Done).then_some((book, id, true)));
    }

    /// Takes one call a step further.
    fn advance(&mut self, index: usize) {
        match self.calls[index].reply {
            None => self.run(index),
            Some(reply) => {
                self.answer(index, reply);
                self.calls.remove(index);
            }
        }
    }

    fn release(&mut self, index: usize) {
        let (book, id, _) = self.held.swap_remove(index);
        let statements = self.books[book].release(&self.charge, id, self.now);
        self.send(book, statements);
    }

    /// Ends every call, while each book always has two acquires under way that Redis has yet to see.
    fn settle_while_busy(&mut self, rounds: usize) {
        for _ in 0..rounds {
            let under_way = self.calls.len();
            (0..6).for_each(|n| self.ask(n % 3));
            (0..2 * under_way).for_each(|_| self.advance_first());
            self.renew();
        }
    }

    fn advance_first(&mut self) {
        if !self.calls.is_empty() {
            self.advance(0);
        }
    }
}

#[test]
fn no_slot_is_granted_twice_or_stays_taken_whatever_becomes_of_the_calls() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let charge = Charge::new(&Limit::new("slots", Quota::concurrent(LIMIT as u32)), &Key::global());
        let books = [1000, 2000, 3000].map(Book::new);
        let mut world =
            World { books, calls: Vec::new(), redis: <_>::default(), held: Vec::new(), charge, now: 0 };
        for _ in 0..200 {
            let book = rng.usize(..3);
            let call = rng.usize(..world.calls.len().max(1));
            match rng.u8(..40) {
                0..=7 => world.ask(book),
                8..=12 if !world.held.is_empty() => world.release(rng.usize(..world.held.len())),
                13 if seed % 2 == 0 => {
                    world.held.push((book, world.books[book].give(&world.charge, world.now), false));
                }
                14 | 15 => {
                    world.now += rng.u64(..TIMEOUT / 2);
                    world.renew();
                }
                _ if world.calls.is_empty() => {}
                // Its caller gives up, and it may still run.
                16..=18 => world.answer(call, Reply::MayHaveRun),
                19 | 20 => {
                    let has_run = world.calls[call].reply.is_some() || rng.bool();
                    world.answer(call, if has_run { Reply::MayHaveRun } else { Reply::NotRun });
                    world.calls.remove(call);
                }
                _ => world.advance(call),
            }
            let granted = world.held.iter().filter(|(.., is_granted)| *is_granted).count() as u64;
            assert!(granted <= LIMIT && granted <= world.taken(), "seed {seed}: a slot could be given twice");
        }

        world.settle_while_busy(3);
        world.now += TIMEOUT / 2;
        world.settle_while_busy(4);
        assert_eq!(world.taken(), world.held.len() as u64, "seed {seed}: Redis is wrong after a renewal");
        assert!(world.taken() >= LIMIT, "seed {seed}: a busy key lacks some of its slots");

        while !world.calls.is_empty() || !world.held.is_empty() {
            world.advance_first();
            if !world.held.is_empty() {
                world.release(0);
            }
        }
        assert_eq!(world.taken(), 0, "seed {seed}");
        assert!(world.books.iter().all(|book| book.due(u64::MAX).is_empty()), "seed {seed}: a line was kept");
    }
}

#[test]
fn a_lower_timeout_brings_the_renewal_forward() {
    let limit = Limit::new("slots", Quota::concurrent(3));
    let [long, short] =
        [15_000, 2000].map(|ms| Charge::new(&limit.clone().with_slot_timeout_ms(ms), &Key::global()));
    let mut book = Book::new(0);
    for (charge, now) in [(&long, 0), (&short, 100)] {
        let (id, ..) = book.ask(charge, now);
        book.answered(charge, id, Reply::Done, now);
    }
    assert_eq!([1099, 1100].map(|now| book.due(now).len()), [0, 1]);
}

/// Beats from one time to another, with Redis's clock `ahead` of ours.
fn beat(heartbeat: &mut Heartbeat, times: std::ops::RangeInclusive<u64>, ahead: u64) {
    times.step_by(BEAT_MS as usize).for_each(|now| _ = heartbeat.answered(Some(now + ahead), now));
}

#[test]
fn an_outage_or_a_step_of_the_clock_does_not_count_against_a_share() {
    const EPOCH: u64 = 1_000_000;
    for (outage, step) in [(60_000, 0), (0, 60_000), (10_000, 10_000)] {
        // The holding was renewed at 0, and is due again just as the gap begins.
        let mut heartbeat = Heartbeat::default();
        let back = 7750 + outage;
        let is_alive =
            |heartbeat: &Heartbeat, now| heartbeat.horizon(TIMEOUT, now).unwrap() < EPOCH + TIMEOUT;
        beat(&mut heartbeat, 0..=7500, EPOCH);
        assert!(is_alive(&heartbeat, back), "before the first beat after the gap");
        beat(&mut heartbeat, back..=back + 7000, EPOCH + step);
        assert!(is_alive(&heartbeat, back + 7000));
        beat(&mut heartbeat, back + 7250..=back + 7500, EPOCH + step);
        assert!(!is_alive(&heartbeat, back + 7500));
    }
}

#[test]
fn a_clock_that_cannot_be_read_keeps_dead_shares_for_one_timeout_at_most() {
    let mut heartbeat = Heartbeat::default();
    heartbeat.missed();
    assert_eq!(heartbeat.horizon(TIMEOUT, 100_000), Some(0));
    heartbeat.refused(100_000);
    assert_eq!(heartbeat.horizon(TIMEOUT, 100_000 + TIMEOUT), None);
}
