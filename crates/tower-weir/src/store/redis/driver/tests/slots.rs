//! One key's slots in the simulation: the instance's side, and its holding in Redis.

use fastrand::Rng;

use super::bench::{Bench, Seen, seen};
use crate::{
    Charge, Key, Limit, Quota,
    model::SlotHolding,
    store::{
        Operation, Part,
        redis::driver::job::{Job, Reply},
    },
};

pub(super) struct Slots {
    holding: SlotHolding,
    sequence: u64,
    acquires: Vec<Reply>,
    /// Kept so that the driver does not take them for abandoned.
    statements: Vec<Reply>,
    held: u64,
    /// The holding in Redis: its slots, and the sequence number and releases that it has seen.
    stored: (u64, u64, u64),
}

impl Default for Slots {
    fn default() -> Self {
        let (sequence, acquires, statements, held, stored) = Default::default();
        Self { holding: SlotHolding::new(1, 0), sequence, acquires, statements, held, stored }
    }
}

impl Slots {
    /// Acquires or releases one slot.
    pub(super) fn act(&mut self, rng: &mut Rng, bench: &Bench) {
        if self.held > 0 && rng.bool() {
            self.held -= 1;
            self.holding.release(1);
            return self.renew(bench);
        }
        if let Some(reply) = self.submit(bench, Operation::Charge) {
            self.holding.ask(1);
            self.acquires.push(reply);
        }
    }

    pub(super) fn renew(&mut self, bench: &Bench) {
        let reply = self.submit(bench, Operation::Restate);
        self.statements.extend(reply);
    }

    fn submit(&mut self, bench: &Bench, operation: Operation) -> Option<Reply> {
        self.sequence += 1;
        let statement = self.holding.statement(self.sequence);
        let charge = Charge::new(&Limit::new("slots", Quota::concurrent(u32::MAX)), &Key::global());
        bench.submit_part(Part::stating(charge, statement), operation).ok()
    }

    /// Runs a job as the script would, and says whether it was for slots.
    pub(super) fn run(&mut self, job: &Job) -> bool {
        let Some(statement) = job.parts[0].statements().map(|both| both.own) else { return false };
        let (slots, sequence, released) = self.stored;
        if statement.sequence > sequence {
            let slots = slots
                .saturating_sub(statement.released - released)
                .clamp(statement.min_held, statement.max_held);
            self.stored = (slots, statement.sequence, statement.released);
        }
        self.stored.0 += u64::from(job.operation == Operation::Charge);
        true
    }

    /// Takes in the answers, and says whether Redis counts every slot that is held.
    pub(super) fn are_counted(&mut self) -> bool {
        self.acquires.retain_mut(|reply| {
            let result = seen(reply);
            if result != Seen::Waiting {
                self.holding.answer(1, result == Seen::Admitted);
                self.held += u64::from(result == Seen::Admitted);
            }
            result == Seen::Waiting
        });
        self.stored.0 >= self.held
    }

    pub(super) fn none_leaked(&self) -> bool {
        self.stored.0 == self.held
    }
}
