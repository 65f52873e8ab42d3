//! Random schedules of faults on a made-up clock. A failure names the seed that repeats it.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use redis::Value;
use tokio::time::Instant;

use super::{
    bench::{Bench, Seen, TIMEOUT, admissions, broken, ms, refusals, seen},
    slots::Slots,
};
use crate::{
    Key, StoreError, StoreErrorKind,
    store::{
        Operation,
        redis::driver::{job::Reply, state::Action},
    },
};

const SCHEDULES: u64 = 3000;
/// Faults come in this first part of a schedule, and Redis is well in the rest.
const FAULTY: Duration = ms(2000);
/// For this much running time after a fault in Redis has ended, requests may still feel it.
const RECOVERY: Duration = ms(1500);

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The process stands still. This and the next are no fault of Redis.
    Pause(Duration),
    FlushScripts,
    LateReplies(Duration),
    /// The connection goes silent for ever, though Redis still runs what it is sent.
    LostReplies,
    Reset,
    /// The server is demoted. New connections reach its successor after this long.
    Failover(Duration),
    Down(Duration),
}

/// Redis and the network, as one connection at a time sees them.
struct Redis {
    /// How often each key has been charged.
    charges: HashMap<Key, u32>,
    round_trip: Duration,
    has_script: bool,
    slow_until: Instant,
    down_until: Instant,
    is_demoted: bool,
    is_silent: bool,
    is_closed: bool,
    replies: VecDeque<(Instant, Result<Vec<Value>, StoreError>)>,
    attempts: Vec<Instant>,
}

struct Waiter {
    key: Key,
    operation: Operation,
    reply: Reply,
    /// The running time at which it was submitted.
    since: Duration,
}

struct Simulation {
    seed: u64,
    rng: Rng,
    bench: Bench,
    redis: Redis,
    slots: Slots,
    waiters: Vec<Waiter>,
    /// Settlements that did not run, which go again as the outbox would send them.
    unsent: Vec<Key>,
    keys: u32,
    /// The time for which the process has run, without its pauses.
    running: Duration,
    /// Until this running time, a request may fail open.
    excused_until: Duration,
    admitted: u64,
    failed_open: u64,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let bench = Bench::new();
        let redis = Redis {
            charges: HashMap::new(),
            // The slowest is still in time, with room for a second trip to load the script.
            round_trip: Duration::from_micros(rng.choice([100, 3000, 20_000, 60_000]).unwrap()),
            has_script: rng.bool(),
            slow_until: bench.now,
            down_until: bench.now,
            is_demoted: false,
            is_silent: false,
            is_closed: false,
            replies: VecDeque::new(),
            attempts: Vec::new(),
        };
        let waiters = Vec::new();
        let unsent = Vec::new();
        let zero = Duration::ZERO;
        Self {
            seed,
            rng,
            bench,
            redis,
            slots: Slots::default(),
            waiters,
            unsent,
            keys: 0,
            running: zero,
            excused_until: zero,
            admitted: 0,
            failed_open: 0,
        }
    }

    fn run(&mut self) {
        // In a third of the schedules Redis is always well, and only the process stalls.
        let kinds = if self.seed.is_multiple_of(3) { 4 } else { 9 };
        while self.running < FAULTY {
            let time = ms(self.rng.u64(1..900));
            let fault = match self.rng.u8(..kinds) {
                0..=2 => Fault::Pause(time),
                3 => Fault::FlushScripts,
                4 => Fault::LateReplies(time),
                5 => Fault::LostReplies,
                6 => Fault::Reset,
                7 => Fault::Failover(time),
                _ => Fault::Down(time),
            };
            self.inject(fault);
            let most = self.rng.choice([2, 40, 900]).unwrap();
            let time = ms(self.rng.u64(..most));
            self.run_with_traffic(time);
        }
        self.run_with_traffic(self.excused_until.saturating_sub(self.running));
        self.run_for(TIMEOUT);

        let admitted = self.admitted;
        self.submit(Operation::Charge, None);
        self.slots.renew(&self.bench);
        self.run_for(TIMEOUT);
        assert!(self.slots.none_leaked(), "seed {}: a slot has outlived a renewal", self.seed);
        assert!(
            self.admitted > admitted && self.waiters.is_empty(),
            "seed {}: limiting did not resume",
            self.seed
        );
    }

    fn inject(&mut self, fault: Fault) {
        let now = self.bench.now;
        let redis = &mut self.redis;
        let lasts = match fault {
            Fault::Pause(time) => {
                self.bench.now += time;
                // After a pause, a new request may come before the driver has its turn.
                if self.rng.bool() {
                    self.submit(Operation::Charge, None);
                }
                return self.turn();
            }
            Fault::FlushScripts => return redis.has_script = false,
            Fault::LateReplies(time) => {
                redis.slow_until = now + time;
                time
            }
            Fault::LostReplies => {
                redis.is_silent = true;
                redis.replies.clear();
                // Nothing shows until the next call is sent.
                4 * TIMEOUT
            }
            Fault::Failover(time) => {
                (redis.is_demoted, redis.has_script, redis.down_until) = (true, false, now + time);
                time
            }
            Fault::Reset | Fault::Down(_) => {
                let time = if let Fault::Down(time) = fault { time } else { Duration::ZERO };
                (redis.is_closed, redis.down_until) = (true, redis.down_until.max(now + time));
                if !self.bench.state.calls.is_empty() {
                    redis.replies = [(now, Err(broken()))].into();
                }
                time
            }
        };
        self.excused_until = self.excused_until.max(self.running + lasts + RECOVERY);
    }

    fn run_with_traffic(&mut self, time: Duration) {
        let end = self.running + time;
        while self.running < end {
            for key in std::mem::take(&mut self.unsent) {
                self.submit(Operation::Force, Some(key));
            }
            for _ in 0..self.rng.choice([1, 1, 1, 4]).unwrap() {
                let operation = if self.rng.u8(..8) == 0 { Operation::Force } else { Operation::Charge };
                self.submit(operation, None);
            }
            self.slots.act(&mut self.rng, &self.bench);
            let pause = ms(self.rng.u64(1..200));
            self.run_for(pause.min(end - self.running));
        }
    }

    fn submit(&mut self, operation: Operation, key: Option<Key>) {
        self.keys += 1;
        let key = key.unwrap_or_else(|| Key::id(self.keys));
        match self.bench.submit_on(&key, operation) {
            Ok(reply) => self.waiters.push(Waiter { key, operation, reply, since: self.running }),
            Err(error) => self.ended(key, operation, Seen::NotRun(error.kind())),
        }
    }

    /// Lets `time` pass with the process running, from one event to the next.
    fn run_for(&mut self, time: Duration) {
        let end = self.bench.now + time;
        self.turn();
        while self.bench.now < end {
            let reply = self.redis.replies.front().map(|(due, _)| *due);
            let events = [self.bench.state.wake_at(), reply, self.redis.attempts.first().copied()];
            let next = events.into_iter().flatten().fold(end, Instant::min);
            assert!(next > self.bench.now, "seed {}: the driver would spin", self.seed);
            self.running += next - self.bench.now;
            self.bench.now = next;
            self.turn();
        }
    }

    fn turn(&mut self) {
        // The driver's timer may fire before the client has read what is waiting in the socket.
        if self.rng.bool() {
            self.act();
        }
        while self.deliver() {
            self.act();
        }
        self.act();
        while self.deliver() {
            self.act();
        }
        self.check_waiters();
    }

    /// Gives the driver one event that is due, if there is one.
    fn deliver(&mut self) -> bool {
        let now = self.bench.now;
        let redis = &mut self.redis;
        let state = &mut self.bench.state;
        if redis.replies.front().is_some_and(|(due, _)| *due <= now) {
            let (_, replies) = redis.replies.pop_front().unwrap();
            if replies.is_err() {
                redis.replies.clear();
            }
            state.replied(replies, now);
        } else if redis.attempts.first().is_some_and(|due| *due <= now) {
            if redis.attempts.remove(0) < redis.down_until {
                state.connect_failed(&broken(), now);
            } else {
                redis.attempts.clear();
                (redis.is_demoted, redis.is_silent, redis.is_closed) = (false, false, false);
                state.connected(self.seed % 5 == 4, now);
            }
        } else {
            return false;
        }
        true
    }

    fn act(&mut self) {
        let now = self.bench.now;
        while let Some(action) = self.bench.state.next_action(now) {
            let due = now.max(self.redis.slow_until) + self.redis.round_trip;
            match action {
                Action::Connect => self.redis.attempts.push(due),
                Action::CheckConnection if self.redis.is_closed => self.bench.state.found_closed(),
                Action::Send(commands) => {
                    let has_body = commands
                        .cmd_iter()
                        .any(|command| command.args_iter().next() == Some(redis::Arg::Simple(b"EVAL")));
                    self.receive(has_body, due);
                }
                Action::GiveBack | Action::Disconnect => self.redis.replies.clear(),
                Action::CheckConnection | Action::EvictIdle | Action::Stop => {}
            }
        }
    }

    /// Redis gets the latest call.
    fn receive(&mut self, has_body: bool, due: Instant) {
        let redis = &mut self.redis;
        let call = self.bench.state.calls.back().unwrap();
        redis.has_script |= has_body;
        let replies = if redis.is_closed {
            Err(broken())
        } else if !redis.has_script {
            Ok(refusals(call, "NOSCRIPT No matching script"))
        } else if redis.is_demoted {
            Ok(refusals(call, "READONLY You can't write against a read only replica."))
        } else {
            for queued in call.jobs.iter().filter(|queued| !self.slots.run(&queued.job)) {
                let charges = redis.charges.entry(queued.job.parts[0].charge.key.clone()).or_default();
                *charges += 1;
                assert_eq!(*charges, 1, "seed {}: charged twice", self.seed);
            }
            Ok(admissions(call))
        };
        if !redis.is_silent {
            redis.replies.push_back((due, replies));
        }
    }

    fn check_waiters(&mut self) {
        assert!(self.slots.are_counted(), "seed {}: a slot could be given twice", self.seed);
        for mut waiter in std::mem::take(&mut self.waiters) {
            match seen(&mut waiter.reply) {
                Seen::Waiting => {
                    let is_late =
                        waiter.operation == Operation::Charge && self.running >= waiter.since + TIMEOUT;
                    assert!(!is_late, "seed {}: a request waits past its deadline", self.seed);
                    self.waiters.push(waiter);
                }
                result => self.ended(waiter.key, waiter.operation, result),
            }
        }
    }

    fn ended(&mut self, key: Key, operation: Operation, result: Seen) {
        let was_charged = self.redis.charges.contains_key(&key);
        let kind = match result {
            Seen::NotRun(kind) => {
                assert!(!was_charged, "seed {}: a job that ran is said not to have", self.seed);
                if operation == Operation::Force {
                    self.unsent.push(key);
                }
                kind
            }
            Seen::MayHaveRun(kind) => kind,
            Seen::Admitted | Seen::Waiting => {
                assert!(was_charged, "seed {}: admitted without a charge", self.seed);
                return self.admitted += 1;
            }
        };
        if kind != StoreErrorKind::Overloaded {
            self.failed_open += 1;
            assert!(
                self.running < self.excused_until,
                "seed {}: failed open with {kind:?} while Redis was well",
                self.seed
            );
        }
    }
}

#[test]
fn no_schedule_charges_twice_overstays_a_deadline_fails_open_without_cause_or_never_recovers() {
    let mut admitted = 0;
    let mut failed_open = 0;
    for seed in 0..SCHEDULES {
        let mut simulation = Simulation::new(seed);
        simulation.run();
        admitted += simulation.admitted;
        failed_open += simulation.failed_open;
    }
    assert!(
        admitted > 20 * SCHEDULES && failed_open > SCHEDULES,
        "{admitted} admitted, {failed_open} failed open"
    );
}
