//! Runs many seeds side by side, and shrinks a schedule that fails.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Range,
    panic::{self, AssertUnwindSafe},
    thread,
};

use fastrand::Rng;
use parking_lot::Mutex;
use siphasher::sip::SipHasher13;

use crate::{
    Redis, Violation,
    coverage::Coverage,
    run::{Report, run},
    schedule::{self, Step},
    setup::Setup,
};

/// A setup with its schedule.
#[derive(Clone)]
pub struct Case {
    pub setup: Setup,
    pub steps: Vec<Step>,
}

#[derive(Default)]
pub struct Summary {
    /// A hash of every event of every seed.
    pub digest: u64,
    /// The seeds that have failed, in order.
    pub failures: Vec<(u64, Violation)>,
    pub coverage: Coverage,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let setup = Setup::new(seed, &mut rng);
        Self { steps: schedule::generate(&setup, &mut rng), setup }
    }

    /// Removes steps for as long as the same rule is still broken, first in large runs and then one by one.
    pub fn shrink(mut self, redis: &mut Redis, violation: &Violation) -> Self {
        self.steps.retain(|step| step.at <= violation.at);
        let mut length = self.steps.len().div_ceil(2);
        while length > 0 {
            let steps_before = self.steps.len();
            let mut start = 0;
            while start < self.steps.len() {
                let mut shorter = self.clone();
                shorter.steps.drain(start..self.steps.len().min(start + length));
                if shorter.run(redis, false).violation.is_some_and(|found| found.rule == violation.rule) {
                    self = shorter;
                } else {
                    start += length;
                }
            }
            if length > 1 || self.steps.len() == steps_before {
                length /= 2;
            }
        }
        self
    }

    /// If it `is_tracing`, the report lists every event.
    pub fn run(&self, redis: &mut Redis, is_tracing: bool) -> Report {
        let result =
            panic::catch_unwind(AssertUnwindSafe(|| run(redis, &self.setup, &self.steps, is_tracing)));
        result.unwrap_or_else(|_| panic!("seed {} has panicked", self.setup.seed))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.setup)?;
        self.steps.iter().try_for_each(|step| writeln!(f, "{:>6} {:?}", step.at, step.action))
    }
}

/// Runs the seeds on so many threads, each with a Redis of its own. The result does not depend on the threads.
pub fn run_seeds(seeds: Range<u64>, threads: usize) -> Summary {
    let seeds = Mutex::new(seeds);
    let summary = Mutex::new(Summary::default());
    let next_seed = || seeds.lock().next();
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let mut redis = Redis::start();
                while let Some(seed) = next_seed() {
                    let report = Case::new(seed).run(&mut redis, false);
                    summary.lock().add(seed, report);
                }
            });
        }
    });
    let mut summary = summary.into_inner();
    summary.failures.sort_by_key(|(seed, _)| *seed);
    summary
}

impl Summary {
    fn add(&mut self, seed: u64, report: Report) {
        let mut hasher = SipHasher13::new();
        (seed, report.digest).hash(&mut hasher);
        // A sum is the same in whatever order the seeds end.
        self.digest = self.digest.wrapping_add(hasher.finish());
        self.coverage.add(&report.coverage);
        self.failures.extend(report.violation.map(|violation| (seed, violation)));
    }
}
