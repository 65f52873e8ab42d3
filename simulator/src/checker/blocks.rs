//! Rule 4: the blocks on counters that an instance has learned of.

use super::{Checker, InstanceId, Rule};
use crate::{
    coverage::Path,
    model::{Answer, Counter},
    wire::{Operation, Request},
};

/// An instance learns of a block's end one trip after Redis has measured it, so there are two times.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KnownBlock {
    pub must_hold_until: u64,
    may_hold_until: u64,
    /// Whether the instance has started it, and Redis has not confirmed it yet.
    is_pending: bool,
    lifted_at: Option<u64>,
}

impl Checker {
    /// The application, or the local policy, has blocked a key for this `time` at some moment `since` then.
    pub fn block_started(&mut self, id: InstanceId, counter: Counter, time: u64, since: u64) {
        self.record(id, "blocks", &(counter, time));
        let now = self.now();
        let block = &mut self.instances[id].of(counter).block;
        // Of two blocks the longer wins, and an instance that believes in the longer one has nothing to send.
        if since + time > block.may_hold_until {
            block.must_hold_until = since + time;
        }
        block.may_hold_until = block.may_hold_until.max(now + time);
        block.is_pending = true;
        block.lifted_at = None;
    }

    /// The application has asked its own instance to lift a block.
    pub fn unblock_called(&mut self, id: InstanceId, counter: Counter) {
        self.record(id, "unblocks", &counter);
        self.instances[id].of(counter).block = KnownBlock::default();
    }

    /// Whether an instance is right to believe that a key is blocked, from the time `since` for so long.
    pub(super) fn may_be_blocked(&mut self, id: InstanceId, counter: Counter, since: u64, time: u64) -> bool {
        let instance = &mut self.instances[id];
        let block = instance.of(counter).block;
        since + time <= block.may_hold_until
            && !block.lifted_at.is_some_and(|lifted| instance.must_know_of(lifted, since))
    }

    pub(super) fn block_sent(&mut self, id: InstanceId, request: &Request) {
        let Some(counter) = request.parts[0].counter().filter(|_| request.operation == Operation::Block)
        else {
            return;
        };
        let block = self.instances[id].of(counter).block;
        if block.lifted_at.is_some() {
            self.fail(
                Rule::Blocks,
                format!("instance {id} puts back the block on {counter:?}, which was lifted"),
            );
        } else if !block.is_pending && self.last_loss > 0 {
            self.reach(Path::BlockRestored);
        }
    }

    pub(super) fn block_lifted(&mut self, counter: Counter) {
        self.events += 1;
        self.lifts.insert(counter, self.events);
        let now = self.now();
        for instance in &mut self.instances {
            let block = &mut instance.of(counter).block;
            block.must_hold_until = 0;
            block.lifted_at = (!block.is_pending).then_some(now);
        }
    }

    /// The script gave this answer in the event `ran`.
    pub(super) fn block_delivered(&mut self, id: InstanceId, answer: &Answer, ran: u64) {
        let now = self.now();
        let is_lifted = self.lifts.get(&answer.counter).is_some_and(|lifted| *lifted > ran);
        let block = &mut self.instances[id].of(answer.counter).block;
        if matches!(answer.operation, Operation::Unblock | Operation::Restart) {
            *block = KnownBlock::default();
        }
        if answer.row.blocked == 0 || answer.operation == Operation::Spent {
            return;
        }
        let ends = answer.ran_at + answer.row.blocked;
        let believed_end = now + answer.row.blocked;
        // A pending block that ends later than the one in Redis has yet to be sent.
        if block.is_pending && block.may_hold_until > believed_end {
            return;
        }
        // A block that the instance has started by itself was not lifted with the one that this late answer shows.
        let is_pending = block.is_pending && is_lifted;
        *block = KnownBlock {
            must_hold_until: if is_lifted { 0 } else { ends.max(block.must_hold_until) },
            may_hold_until: block.may_hold_until.max(believed_end),
            is_pending,
            lifted_at: (is_lifted && !is_pending).then_some(now),
        };
    }
}
