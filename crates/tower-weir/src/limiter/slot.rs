//! One request's slots under one limit. Dropping them frees them, however the request ends.

use std::sync::Arc;

use super::{
    engine::Engine,
    holdings::{Change, Holdings},
};
use crate::{charge::Charge, store::Operation};

pub(super) struct Slot {
    charge: Charge,
    place: Place,
}

enum Place {
    Memory(Arc<Engine>),
    /// With what a drop would mean now.
    Redis(Arc<Holdings>, Change),
}

impl Slot {
    pub(super) fn in_memory(engine: &Arc<Engine>, charge: &Charge) -> Box<Self> {
        Box::new(Self { charge: charge.clone(), place: Place::Memory(engine.clone()) })
    }

    /// Slots that are about to be asked of Redis. `charge` gets the statement that must go with it.
    pub(super) fn ask(holdings: &Arc<Holdings>, charge: &mut Charge) -> Box<Self> {
        let slot = Self { charge: charge.clone(), place: Place::Redis(holdings.clone(), Change::Unanswered) };
        charge.statement = Some(Box::new(holdings.ask(charge)));
        Box::new(slot)
    }

    /// Takes in Redis's answer, and gives the slots if they were `granted`.
    pub(super) fn answered(mut self: Box<Self>, granted: bool) -> Option<Box<Self>> {
        if let Place::Redis(holdings, on_drop) = &mut self.place {
            *on_drop = if granted { Change::Released } else { Change::Refused };
            if granted {
                holdings.note(&self.charge, Change::Granted);
            }
        }
        granted.then_some(self)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        match &self.place {
            Place::Memory(engine) => _ = engine.memory.run_one(Operation::Refund { mark: 0 }, &self.charge),
            Place::Redis(holdings, change) => holdings.note(&self.charge, *change),
        }
    }
}
