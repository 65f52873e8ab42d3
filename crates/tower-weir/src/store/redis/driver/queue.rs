//! The jobs that wait to be sent to one server.

use std::{collections::VecDeque, sync::Weak, task::Waker};

use futures_util::future::{BoxFuture, Fuse};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::job::{Caller, Job, Queued, Stall};
use crate::model::Algorithm;

/// A batch is full at this weight, where its script takes Redis about a millisecond.
const FULL: usize = 2048;

/// The driver's task. Whoever holds the lock can poll it.
pub(super) type Turns = Mutex<Fuse<BoxFuture<'static, ()>>>;

/// Jobs in order of deadline, which for one caller is the order that it made them in.
#[derive(Default)]
pub(super) struct Queue {
    jobs: VecDeque<Queued>,
    /// How many jobs have ever been added.
    pushed: u64,
    weight: usize,
    /// How many of the jobs count toward the capacity.
    requests: usize,
    /// When the queue last stopped being empty.
    waiting_since: Option<Instant>,
    /// How many jobs are worth waking the driver for. The driver sets it.
    pub(super) min_batch: usize,
    /// Wakes the driver. It is taken when it is used, and the driver puts it back at each turn.
    pub(super) driver: Option<Waker>,
    /// The driver itself, for a caller to take a turn with.
    pub(super) task: Weak<Turns>,
    /// No call is in flight, and the last held one job, so the next job has nothing to wait for.
    pub(super) is_quiet: bool,
    pub(super) turns: u64,
    /// Rises with each new driver, so that one that has been replaced can tell.
    pub(super) generation: u64,
    /// No more jobs will come.
    pub(super) closed: bool,
}

impl Queue {
    pub(super) fn has_room_for(&self, job: &Job, capacity: usize) -> bool {
        job.caller == Caller::Background || self.requests < capacity
    }

    /// Adds a job. Gives the driver's waker if it now has a batch to send or an earlier deadline to keep.
    #[inline(always)]
    pub(super) fn push(&mut self, mut queued: Queued, now: impl FnOnce() -> Instant) -> Option<Waker> {
        self.pushed += 1;
        queued.serial = self.pushed;
        let had_batch = self.has_batch();
        let deadline = queued.job.deadline;
        let index = match self.jobs.back() {
            Some(last) if last.job.deadline > deadline => {
                self.jobs.partition_point(|other| other.job.deadline <= deadline)
            }
            _ => self.jobs.len(),
        };
        self.insert(index, queued, now);
        if index == 0 || (self.has_batch() && !had_batch) { self.driver.take() } else { None }
    }

    /// Takes back jobs that Redis did not run, ahead of those that came after them.
    pub(super) fn put_back(&mut self, jobs: Vec<Queued>, now: Instant) {
        let order = |queued: &Queued| (queued.job.deadline, queued.serial);
        for queued in jobs.into_iter().rev() {
            let index = self.jobs.partition_point(|other| order(other) < order(&queued));
            self.insert(index, queued, || now);
        }
    }

    #[inline(always)]
    fn insert(&mut self, index: usize, queued: Queued, now: impl FnOnce() -> Instant) {
        self.waiting_since.get_or_insert_with(now);
        self.weight += weight(&queued.job);
        self.requests += usize::from(queued.job.caller == Caller::Request);
        if index == self.jobs.len() {
            self.jobs.push_back(queued);
        } else {
            self.jobs.insert(index, queued);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Whether enough jobs wait to make a batch.
    pub(super) fn has_batch(&self) -> bool {
        self.weight >= FULL || self.jobs.len() >= self.min_batch.max(1)
    }

    pub(super) fn waiting_since(&self) -> Option<Instant> {
        self.waiting_since
    }

    pub(super) fn first_deadline(&self) -> Option<Instant> {
        self.jobs.front().map(|queued| queued.job.deadline)
    }

    pub(super) fn postpone(&mut self, stall: Stall) {
        for queued in &mut self.jobs {
            queued.postpone(stall);
        }
        self.jobs.make_contiguous().sort_by_key(|queued| queued.job.deadline);
    }

    pub(super) fn take_batch(&mut self, max_count: usize) -> Vec<Queued> {
        self.take_while(max_count, |_, weight_taken| weight_taken < FULL)
    }

    pub(super) fn take_expired(&mut self, now: Instant) -> Vec<Queued> {
        self.take_while(usize::MAX, |job, _| job.deadline <= now)
    }

    pub(super) fn take_all(&mut self) -> Vec<Queued> {
        self.take_while(usize::MAX, |_, _| true)
    }

    fn take_while(&mut self, max_count: usize, wanted: impl Fn(&Job, usize) -> bool) -> Vec<Queued> {
        let mut count = 0;
        let mut weight_taken = 0;
        for Queued { job, .. } in self.jobs.iter().take(max_count) {
            if !wanted(job, weight_taken) {
                break;
            }
            count += 1;
            weight_taken += weight(job);
            self.requests -= usize::from(job.caller == Caller::Request);
        }
        self.weight -= weight_taken;
        if count == self.jobs.len() {
            self.waiting_since = None;
        }
        self.jobs.drain(..count).collect()
    }
}

/// Roughly the most that a job costs Redis, in half microseconds.
fn weight(job: &Job) -> usize {
    let algorithms = job.charges().map(|charge| charge.quota().algorithm());
    algorithms.map(|algorithm| if algorithm == Algorithm::SlidingLog { 32 } else { 12 }).sum()
}
