//! What the checker keeps for each instance, and the events of an instance's life.

use std::collections::BTreeMap;

use super::{
    Checker, blocks::KnownBlock, invoice::Ledger, local::LocalState, losses::LossWatch, overrides::Overrides,
    receipts::Receipts, slots::Permit,
};
use crate::model::{Answer, Counter};

/// Each process gets the next number, so a machine has a new one after each restart.
pub type InstanceId = usize;

/// The manual promises that Redis decides requests again within this time of the end of a fault.
const RECOVERY: u64 = 1000;
/// The manual promises that an instance learns of a change in Redis within this time.
pub(super) const PROPAGATION: u64 = 2000;
/// After this long without a call, an instance may poll only once in the second time.
const IDLE_AFTER: u64 = 10_000;
const IDLE_POLL: u64 = 5000;

#[derive(Default)]
pub(super) struct Instance {
    pub machine: Option<usize>,
    pub skew: i64,
    pub started_at: u64,
    pub is_stopping: bool,
    pub has_ended: bool,
    /// When the last fault ends that keeps Redis from deciding its requests.
    pub troubled_until: Option<u64>,
    /// The same, but only for faults during which the other instances can still read Redis's clock.
    pub singled_out_until: Option<u64>,
    /// The answers that it has had lately, the oldest first.
    pub replies: Vec<Reply>,
    pub counters: BTreeMap<Counter, Knowledge>,
    pub overrides: Overrides,
    /// How long Redis's time took to reach it, when it last asked for that.
    pub override_lag: Option<u64>,
    pub permits: Vec<Permit>,
    /// When it last took, freed or asked for a slot.
    pub slots_changed_at: u64,
    /// The fewest and the most instances that it can believe to be making outbound calls.
    pub callers: [u64; 2],
    pub loss_watch: LossWatch,
    pub receipts: Receipts,
    /// When its latest call began, and the latest call that followed a long pause.
    pub last_call_at: u64,
    pub woke_at: u64,
}

/// An answer that has reached the instance.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub answer: Answer,
    pub event: u64,
    pub sent_at: u64,
    pub delivered_at: u64,
    /// The units that Redis has granted and no caller has been served with.
    pub unclaimed: u64,
    /// Whether a caller has been given this very answer.
    pub is_claimed: bool,
}

/// All that concerns one instance and one counter.
#[derive(Default)]
pub(super) struct Knowledge {
    pub ledger: Ledger,
    pub local: LocalState,
    pub block: KnownBlock,
}

impl Instance {
    /// Whether it is an application's, and takes requests.
    pub fn is_serving(&self) -> bool {
        self.machine.is_some() && !self.is_stopping && !self.has_ended
    }

    /// The time on its own clock.
    pub fn clock(&self, now: u64) -> u64 {
        now.saturating_add_signed(self.skew)
    }

    /// Whether a fault can have kept Redis from deciding one of its requests at this time or later.
    pub fn is_troubled_since(&self, time: u64) -> bool {
        self.troubled_until.is_some_and(|until| until + RECOVERY >= time)
    }

    /// Whether it has had the time to learn of what happened in Redis at this `time`.
    pub fn must_know_of(&self, time: u64, now: u64) -> bool {
        let pause = if self.may_be_idle(now) { IDLE_POLL } else { 0 };
        time.max(self.started_at).max(self.woke_at).max(self.troubled_until.unwrap_or(0))
            + pause
            + PROPAGATION
            <= now
    }

    pub fn may_be_idle(&self, now: u64) -> bool {
        now >= self.last_call_at.max(self.started_at) + IDLE_AFTER
    }

    pub fn of(&mut self, counter: Counter) -> &mut Knowledge {
        self.counters.entry(counter).or_default()
    }
}

impl Checker {
    /// An instance starts on a machine, or an operator's command does. `troubled_until` is the end of the machine's last fault.
    pub fn started(&mut self, machine: Option<usize>, troubled_until: Option<u64>) -> InstanceId {
        let skew = machine.map_or(0, |machine| self.setup.machines[machine].skew);
        self.instances.push(Instance {
            machine,
            skew,
            started_at: self.now(),
            troubled_until,
            singled_out_until: troubled_until,
            callers: [1, 1],
            ..Instance::default()
        });
        self.record(self.instances.len() - 1, "starts on machine", &machine);
        self.instances.len() - 1
    }

    pub fn stopping(&mut self, id: InstanceId) {
        self.record(id, "flushes", &());
        self.instances[id].is_stopping = true;
    }

    /// An operator's command exits with so many things `pending`, and gives those up.
    pub fn command_ends(&mut self, pending: usize) {
        self.alarms.may_give_up |= pending > 0;
    }

    pub fn ended(&mut self, id: InstanceId) {
        self.record(id, "ends", &());
        self.instances[id].has_ended = true;
        for call in
            Vec::from_iter(self.calls.iter().filter(|(_, call)| call.instance == id).map(|(id, _)| *id))
        {
            self.abandon_call(call);
        }
    }

    /// A fault hits a machine. If it `stops_everyone`, no instance can read Redis's clock meanwhile.
    pub fn troubled(&mut self, machine: usize, until: u64, stops_everyone: bool) {
        for instance in self.instances.iter_mut().filter(|one| one.machine == Some(machine) && !one.has_ended)
        {
            instance.troubled_until = instance.troubled_until.max(Some(until));
            if !stops_everyone {
                instance.singled_out_until = instance.singled_out_until.max(Some(until));
            }
        }
    }

    pub fn is_troubled(&self, id: InstanceId) -> bool {
        self.instances[id].is_troubled_since(self.now())
    }

    /// The time by which an instance ends overrides and blocks by name.
    pub(super) fn override_time(&self, id: InstanceId) -> u64 {
        self.instances[id].override_lag.map_or(self.clock(id), |lag| self.now() - lag)
    }

    /// The time on an instance's own clock.
    pub fn clock(&self, id: InstanceId) -> u64 {
        self.instances[id].clock(self.now())
    }
}
