//! One request's slots under one limit. Dropping them frees them, however the request ends.

use std::sync::Arc;

use super::shares::{Change, Shares};
use crate::{
    limiter::queues::WaitQueues,
    model::Charge,
    store::{Operation, memory::MemoryStore},
};

/// What a slot needs in order to free itself.
pub(crate) struct Slots {
    pub(crate) memory: Arc<MemoryStore>,
    pub(crate) shares: Option<Arc<Shares>>,
    pub(crate) queues: Arc<WaitQueues>,
}

pub(crate) struct Slot {
    slots: Arc<Slots>,
    charge: Charge,
    place: Place,
}

enum Place {
    Memory,
    /// With what a drop would mean now.
    Redis(Arc<Shares>, Change),
}

impl Slot {
    pub(crate) fn in_memory(slots: &Arc<Slots>, charge: &Charge) -> Box<Self> {
        Box::new(Self { slots: slots.clone(), charge: charge.clone(), place: Place::Memory })
    }

    /// Slots that are about to be asked of Redis. `charge` gets the statement that must go with it.
    pub(crate) fn ask(slots: &Arc<Slots>, charge: &mut Charge) -> Option<Box<Self>> {
        let shares = slots.shares.clone()?;
        let statement = shares.ask(charge);
        let slot = Self {
            slots: slots.clone(),
            charge: charge.clone(),
            place: Place::Redis(shares, Change::Unanswered),
        };
        charge.statement = Some(Box::new(statement));
        Some(Box::new(slot))
    }

    /// Takes in Redis's answer, and gives the slots if they were `granted`.
    pub(crate) fn answered(mut self: Box<Self>, granted: bool) -> Option<Box<Self>> {
        if let Place::Redis(shares, on_drop) = &mut self.place {
            *on_drop = if granted { Change::Released } else { Change::Refused };
            if granted {
                shares.note(&self.charge, Change::Granted);
            }
        }
        granted.then_some(self)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        match &self.place {
            Place::Redis(shares, change) => shares.note(&self.charge, *change),
            Place::Memory => _ = self.slots.memory.run_one(Operation::Refund { mark: 0 }, &self.charge),
        }
        if matches!(self.place, Place::Memory | Place::Redis(_, Change::Released)) {
            self.slots.queues.wake(self.charge.counter);
        }
    }
}
