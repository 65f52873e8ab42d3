//! Rule 4: the blocks on counters that an instance has learned of.

use super::{
    Checker, InstanceId, Rule,
    calls::{Call, Seen},
};
use crate::{
    coverage::Path,
    model::{Answer, Counter, Name},
    wire::{Operation, Request},
};

/// Two blocks that end this close together are the same one to an instance, whatever its round trip.
const SAME_END: u64 = 200;

/// An instance learns of a block's end one trip after Redis has measured it, so there are two times.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KnownBlock {
    pub must_hold_until: u64,
    may_hold_until: u64,
    /// Whether the instance has started it, and Redis has not confirmed it yet.
    is_pending: bool,
    /// Whether the local policy has started it, so that a settlement lifts it while it is pending.
    is_breach: bool,
    /// When it learned of it or started it.
    since: u64,
    lifted_at: Option<u64>,
    /// Whether the log of lifts has that lift, so that the instance can learn of it, and whether it has.
    is_lift_logged: bool,
    is_lift_read: bool,
    /// The end of the block that it has put back after that lift.
    revived_until: Option<u64>,
    /// Whether its application has asked it to lift one.
    has_lifted: bool,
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
        *block = KnownBlock {
            is_pending: true,
            is_breach: false,
            lifted_at: None,
            is_lift_read: false,
            revived_until: None,
            ..*block
        };
        block.since = if block.since == 0 { since } else { block.since };
    }

    /// The block that has just started is the local policy's.
    pub(super) fn breach_started(&mut self, id: InstanceId, counter: Counter) {
        self.instances[id].of(counter).block.is_breach = true;
    }

    /// A reservation is settled for less, which lifts a block that the local policy has started.
    pub(super) fn settled_under_block(&mut self, id: InstanceId, counter: Counter) {
        let block = &mut self.instances[id].of(counter).block;
        if block.is_breach && block.is_pending {
            block.must_hold_until = 0;
            block.has_lifted = true;
        }
    }

    /// A refused request gives back what its other limits have charged, which is a refund like any other. It cannot have
    /// paid a limit that refused it, or one whose key was blocked before it came.
    pub(super) fn charges_given_back(&mut self, call: &Call, violated: &[Seen]) {
        if call.limits.len() < 2 {
            return;
        }
        for asked in &call.limits {
            let counter = asked.ask.charge.counter;
            let has_refused = violated.iter().any(|seen| seen.name == counter.name);
            let was_blocked = asked.blocked_until > call.started_at;
            if !has_refused && !was_blocked {
                self.settled_under_block(call.instance, counter);
            }
        }
    }

    /// The application has asked its own instance to lift a block.
    pub fn unblock_called(&mut self, id: InstanceId, counter: Counter) {
        self.record(id, "unblocks", &counter);
        self.instances[id].of(counter).block = KnownBlock { has_lifted: true, ..KnownBlock::default() };
    }

    /// Whether an instance is right to believe that a key is blocked, from the time `since` for so long.
    pub(super) fn may_be_blocked(&mut self, id: InstanceId, counter: Counter, since: u64, time: u64) -> bool {
        let instance = &mut self.instances[id];
        let block = instance.of(counter).block;
        since + time <= block.may_hold_until
            && !block
                .lifted_at
                .is_some_and(|lifted| block.is_lift_logged && instance.must_know_of(lifted, since))
    }

    pub(super) fn block_sent(&mut self, id: InstanceId, request: &Request) {
        let Some(counter) = request.parts[0].counter().filter(|_| request.operation == Operation::Block)
        else {
            return;
        };
        let block = self.instances[id].of(counter).block;
        if block.lifted_at.is_some() && block.is_lift_read {
            self.fail(
                Rule::Blocks,
                format!("instance {id} puts back the block on {counter:?}, which was lifted"),
            );
        } else if !block.is_pending && self.last_loss > 0 {
            self.reach(Path::BlockRestored);
        }
    }

    /// Redis has run an operation on a counter that was `blocked_until` then.
    pub(super) fn block_changed(&mut self, id: InstanceId, answer: &Answer, blocked_until: u64) {
        let counter = answer.counter;
        let block = &mut self.instances[id].of(counter).block;
        match answer.operation {
            // It has not read the lift yet, and must undo this when it does.
            Operation::Block if block.lifted_at.is_some() && blocked_until < answer.ran_at => {
                block.revived_until = Some(answer.ran_at + answer.cost);
                self.lifted_blocks.insert((counter, answer.ran_at + answer.cost));
            }
            // A request has started a new block, which is none of the lifted ones however close their ends are.
            Operation::Charge if blocked_until <= answer.ran_at && answer.row.blocked > 0 => {
                let ends = answer.ran_at + answer.row.blocked;
                self.lifted_blocks.retain(|(one, until)| *one != counter || until.abs_diff(ends) >= SAME_END);
            }
            Operation::Refund if answer.ran_at + answer.row.blocked < blocked_until => {
                self.reach(Path::RefundLiftsBlock);
                self.block_lifted(counter, blocked_until);
            }
            Operation::Unblock | Operation::Restart => {
                let was_lifted = self
                    .lifted_blocks
                    .iter()
                    .any(|(one, ends)| *one == counter && ends.abs_diff(blocked_until) < SAME_END);
                let is_by_itself = !block.has_lifted && self.instances[id].machine.is_some();
                if is_by_itself && blocked_until > answer.ran_at && !was_lifted && self.last_loss == 0 {
                    self.fail(
                        Rule::Blocks,
                        format!("instance {id} lifts a block on {counter:?} that nobody has lifted"),
                    );
                }
                self.block_lifted(counter, blocked_until);
            }
            _ => {}
        }
    }

    pub(super) fn block_lifted(&mut self, counter: Counter, blocked_until: u64) {
        self.events += 1;
        self.lifts.insert(counter, self.events);
        self.lifted_blocks.insert((counter, blocked_until));
        let now = self.now();
        for instance in &mut self.instances {
            let block = &mut instance.of(counter).block;
            let lifted_at = (!block.is_pending).then_some(now);
            *block = KnownBlock {
                must_hold_until: 0,
                lifted_at,
                is_lift_logged: false,
                is_lift_read: false,
                revived_until: None,
                ..*block
            };
        }
    }

    /// An `entry` such as `reset id:0 plan:bill` has been added to the log of lifts, unless it is empty.
    pub(super) fn lift_logged(&mut self, entry: &str) {
        if let Some((counter, _)) = parse_lift(entry) {
            self.instances.iter_mut().for_each(|instance| instance.of(counter).block.is_lift_logged = true);
        }
    }

    /// Redis may have lost the log of lifts, so an instance that has not read a lift never will.
    pub(super) fn lifts_lost(&mut self) {
        for knowledge in self.instances.iter_mut().flat_map(|instance| instance.counters.values_mut()) {
            knowledge.block.is_lift_logged = knowledge.block.is_lift_read;
        }
    }

    pub(super) fn lifts_delivered(&mut self, id: InstanceId, lines: &str, sent_at: u64, is_in_time: bool) {
        for (time, entry) in lines.lines().filter_map(|line| line.split_once(' ')) {
            let time: u64 = time.parse().expect("a time");
            let (counter, is_reset) = parse_lift(entry).expect("a lift of the simulator's");
            self.record(id, "reads the lift of", &(counter, is_reset));
            self.reach(Path::LiftRead);
            let now = self.now();
            let block = &mut self.instances[id].of(counter).block;
            // The instance knows the time of the lift only to within the time that this reply took.
            if block.since <= time + (now - sent_at) + 2 {
                block.must_hold_until = 0;
            }
            // The lift was of a block that only this instance had. If it has sent that since, it must now undo it.
            if block.since < time && block.may_hold_until > now {
                self.lifted_blocks.insert((counter, block.may_hold_until));
            }
            block.is_lift_read |= is_in_time
                && block.lifted_at.is_some_and(|lifted_at| lifted_at <= time && block.since < lifted_at);
            if is_reset {
                self.reset_read(id, counter, time, is_in_time);
            }
        }
    }

    pub(super) fn check_revived_blocks(&mut self, id: InstanceId) {
        let now = self.now();
        let instance = &self.instances[id];
        for (&counter, knowledge) in &instance.counters {
            let KnownBlock { lifted_at, is_lift_logged, revived_until, .. } = knowledge.block;
            let is_back =
                revived_until.is_some_and(|until| until > now && until == self.store.blocked_until(counter));
            if is_back
                && is_lift_logged
                && lifted_at.is_some_and(|lifted| instance.must_know_of(lifted.max(self.last_loss), now))
            {
                return self.fail(
                    Rule::Blocks,
                    format!("instance {id} has put back the block on {counter:?}, which was lifted"),
                );
            }
        }
    }

    /// The script gave this answer in the event `ran`.
    pub(super) fn block_delivered(&mut self, id: InstanceId, answer: &Answer, ran: u64) {
        let now = self.now();
        let is_lifted = self.lifts.get(&answer.counter).is_some_and(|lifted| *lifted > ran);
        let block = &mut self.instances[id].of(answer.counter).block;
        if matches!(answer.operation, Operation::Unblock | Operation::Restart) {
            *block = KnownBlock { has_lifted: block.has_lifted, ..KnownBlock::default() };
        }
        if answer.row.blocked == 0 || answer.operation == Operation::Report {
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
        let is_same = block.may_hold_until.abs_diff(believed_end) < SAME_END;
        // This is the very block that was lifted, which a loss of data or an instance has brought back.
        let has_come_back = self
            .lifted_blocks
            .iter()
            .any(|(one, until)| *one == answer.counter && until.abs_diff(ends) < SAME_END);
        if has_come_back && is_same && !is_lifted {
            block.must_hold_until = 0;
            block.is_lift_read = false;
            block.is_lift_logged &= block.revived_until.is_some();
            block.may_hold_until = block.may_hold_until.max(believed_end);
            return;
        }
        *block = KnownBlock {
            must_hold_until: if is_lifted { 0 } else { ends.max(block.must_hold_until) },
            may_hold_until: block.may_hold_until.max(believed_end),
            is_pending,
            since: if is_same { block.since } else { now },
            lifted_at: (is_lifted && !is_pending).then_some(now),
            is_lift_read: false,
            revived_until: None,
            ..*block
        };
    }
}

/// The counter in an entry of the log of lifts, and whether it was reset.
fn parse_lift(entry: &str) -> Option<(Counter, bool)> {
    let [kind, key, series] = Vec::from_iter(entry.split(' '))[..] else { return None };
    let counter = Counter {
        name: Name::parse(series.split(':').next()?)?,
        key: key.strip_prefix("id:")?.parse().ok()?,
    };
    Some((counter, kind == "reset"))
}
