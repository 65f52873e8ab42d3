//! The requests that wait for one server.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::job::Job;

/// A batch is full at this weight, where its script takes Redis about a millisecond.
const FULL: usize = 2048;
/// Room beyond the capacity for refunds and settlements, which no policy can stand in for.
const SPARE: usize = 4096;

/// Jobs in order of deadline, which for one caller is the order it made them in.
#[derive(Default)]
pub(super) struct Queue {
    jobs: VecDeque<Job>,
    weight: usize,
    /// How many jobs make a batch worth sending. The driver sets it.
    pub(super) enough: usize,
    /// The node is gone, so the driver ends once the queue is empty.
    pub(super) closed: bool,
}

impl Queue {
    /// Adds `job` unless the queue is full, and says whether the driver needs waking.
    pub(super) fn push(&mut self, job: Job, capacity: usize) -> Option<bool> {
        let spare = if job.request.is_correction() { SPARE } else { 0 };
        if self.jobs.len() >= capacity.saturating_add(spare) {
            return None;
        }
        let (was_ready, deadline) = (self.is_ready(), job.request.deadline);
        let place = match self.jobs.back() {
            Some(last) if last.request.deadline > deadline => {
                self.jobs.partition_point(|other| other.request.deadline <= deadline)
            }
            _ => self.jobs.len(),
        };
        self.weight += weight(&job);
        self.jobs.insert(place, job);
        Some(place == 0 || self.is_ready() && !was_ready)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.weight >= FULL || self.jobs.len() >= self.enough.max(1)
    }

    pub(super) fn first_deadline(&self) -> Option<Instant> {
        self.jobs.front().map(|job| job.request.deadline)
    }

    pub(super) fn take_batch(&mut self) -> Vec<Job> {
        self.take_while(|_, taken| taken < FULL)
    }

    /// Takes jobs from the front while `wanted` says so, given the weight taken so far.
    pub(super) fn take_while(&mut self, wanted: impl Fn(&Job, usize) -> bool) -> Vec<Job> {
        let (mut count, mut taken) = (0, 0);
        while let Some(job) = self.jobs.get(count).filter(|job| wanted(job, taken)) {
            (count, taken) = (count + 1, taken + weight(job));
        }
        self.weight -= taken;
        self.jobs.drain(..count).collect()
    }
}

/// Roughly the most that a job costs Redis, in half microseconds.
fn weight(job: &Job) -> usize {
    let charges = job.request.charges.iter();
    charges
        .map(|charge| if charge.quota().algorithm() == crate::quota::Algorithm::SlidingLog { 32 } else { 12 })
        .sum()
}
