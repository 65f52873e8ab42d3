//! Judges a run by eight [rules](Rule).
//!
//! The checker is told everything in the order in which it happens: what each caller asks and is told, what each instance
//! sends, what Redis runs, and which replies arrive. It works out every quota by itself.
//!
//! | File | Judges |
//! |---|---|
//! | `commands` | Each reply of Redis, against the model of the store |
//! | `calls`, `admissions`, `refusals` | Each result that a caller gets, against the replies that its instance had |
//! | `local` | What the local policy decides |
//! | `invoice` | That what was served is what Redis holds |
//! | `receipts` | The calls on billing periods whose replies are lost, and the records that have an id |
//! | `blocks`, `slots`, `alarms`, `losses`, `thresholds`, `activity` | The last five rules |

mod activity;
mod admissions;
mod alarms;
mod blocks;
mod calls;
mod commands;
mod instance;
mod invoice;
mod local;
mod losses;
mod overrides;
mod receipts;
mod refusals;
mod slots;
mod thresholds;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Debug},
    hash::{Hash, Hasher},
    rc::Rc,
};

use siphasher::sip::SipHasher13;
use tokio::time::Instant;

use self::{alarms::Alarms, calls::Call, instance::Instance, receipts::OnceRecord, thresholds::Thresholds};
pub use self::{
    calls::{Ask, Outcome, Payment, Seen},
    commands::{Command, Received},
    instance::InstanceId,
};
use crate::{
    coverage::{Coverage, Path},
    model::{Counter, Store},
    setup::{BOUNDARY, Setup},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// What Redis admits fits the state that it then held. Under the local policy, an instance admits no more than a model that
    /// was given the same replies.
    Admissions = 1,
    /// Every refusal is justified by that state.
    Refusals,
    /// After the faults and a flush, a billing period holds what was served and settled, to the unit and the credit. The only
    /// differences are usage that was logged, data that Redis lost, and what a killed instance had not sent.
    Invoice,
    /// A block holds on an instance that has learned of it, until it ends or is lifted. A lifted block stays lifted.
    Blocks,
    /// Redis grants no slot past the holdings that have not expired, and none stays taken once it is dropped.
    Slots,
    /// The counters of what went uncounted rise for every fault that could be detected, and for nothing else.
    Alarms,
    /// A threshold is announced if a key has reached it, and only then. It is repeated only after a fault.
    Thresholds,
    /// The published activity never has more decisions than the instances made.
    Activity,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    /// In milliseconds from the start of the run.
    pub at: u64,
    pub text: String,
}

pub struct Checker {
    setup: Rc<Setup>,
    start: Instant,
    store: Store,
    instances: Vec<Instance>,
    calls: BTreeMap<u64, Call>,
    /// Numbers the events, as many happen in one millisecond.
    events: u64,
    /// For each counter, the event in which Redis last lifted its block.
    lifts: BTreeMap<Counter, u64>,
    /// The ends of the blocks that have been lifted.
    lifted_blocks: BTreeSet<(Counter, u64)>,
    /// The records that have an id, by that id.
    once: Vec<OnceRecord>,
    /// The counters of which Redis may have lost data, and when it last lost any.
    damaged: BTreeSet<Counter>,
    last_loss: u64,
    last_override_change: u64,
    alarms: Alarms,
    thresholds: Thresholds,
    digest: SipHasher13,
    is_tracing: bool,
    pub trace: RefCell<Vec<String>>,
    pub coverage: Coverage,
    /// The first one, as the others may only follow from it.
    pub violation: Option<Violation>,
}

impl Checker {
    /// If it `is_tracing`, it keeps a line for every event.
    pub fn new(setup: Rc<Setup>, is_tracing: bool) -> Self {
        Self {
            setup,
            start: Instant::now(),
            store: Store::new(BOUNDARY),
            instances: Vec::new(),
            calls: BTreeMap::new(),
            events: 0,
            lifts: BTreeMap::new(),
            lifted_blocks: BTreeSet::new(),
            once: Vec::new(),
            damaged: BTreeSet::new(),
            last_loss: 0,
            last_override_change: 0,
            alarms: Alarms::default(),
            thresholds: Thresholds::default(),
            digest: SipHasher13::new(),
            is_tracing,
            trace: RefCell::default(),
            coverage: Coverage::default(),
            violation: None,
        }
    }

    /// The true time, which is also Redis's.
    pub fn now(&self) -> u64 {
        self.setup.start + self.elapsed()
    }

    pub fn elapsed(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    /// A hash of all the events so far.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn reach(&mut self, path: Path) {
        self.coverage.reach(path);
    }

    pub fn trace(&self, text: fmt::Arguments<'_>) {
        if self.is_tracing {
            self.trace.borrow_mut().push(format!("{:>6} {text}", self.elapsed()));
        }
    }

    /// Checks what must hold at any time when the instances have nothing left to do.
    pub fn check_invariants(&mut self) {
        for id in 0..self.instances.len() {
            if self.instances[id].is_serving() {
                self.check_holdings(id);
                self.check_overrides_are_fresh(id);
                self.check_markers(id);
                self.check_revived_blocks(id);
            }
        }
    }

    /// Adds an event to the digest and the trace, and returns its number.
    fn record(&mut self, instance: InstanceId, what: &str, event: &(impl Debug + Hash)) -> u64 {
        (self.elapsed(), instance, what, event).hash(&mut self.digest);
        self.trace(format_args!("instance {instance} {what} {event:?}"));
        self.events += 1;
        self.events
    }

    fn fail(&mut self, rule: Rule, text: String) {
        self.trace(format_args!("VIOLATION {text}"));
        let at = self.elapsed();
        self.violation.get_or_insert(Violation { rule, at, text });
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {} ({:?}) is broken at {} ms: {}", self.rule as u8, self.rule, self.at, self.text)
    }
}

/// Which of the two long windows holds this time.
fn window(time: u64) -> usize {
    usize::from(time >= BOUNDARY)
}
