//! One request's slots under one limit. Dropping them frees them, however the request ends.

use std::sync::Arc;

use super::shares::Change;
use crate::{limiter::engine::Engine, model::Charge, store::Operation};

pub(crate) struct Slot {
    engine: Arc<Engine>,
    charge: Charge,
    /// For slots in Redis, what a drop would mean now.
    on_drop: Option<Change>,
}

impl Slot {
    pub(crate) fn in_memory(engine: &Arc<Engine>, charge: &Charge) -> Box<Self> {
        Box::new(Self { engine: engine.clone(), charge: charge.clone(), on_drop: None })
    }

    /// Slots that are about to be asked of Redis. `charge` gets the statement that must go with it.
    pub(crate) fn ask(engine: &Arc<Engine>, charge: &mut Charge) -> Option<Box<Self>> {
        let statement = engine.shares.as_ref()?.ask(charge);
        let slot = Self { engine: engine.clone(), charge: charge.clone(), on_drop: Some(Change::Unanswered) };
        charge.statement = Some(Box::new(statement));
        Some(Box::new(slot))
    }

    /// Takes in Redis's answer, and gives the slots if they were `granted`.
    pub(crate) fn answered(mut self: Box<Self>, granted: bool) -> Option<Box<Self>> {
        self.on_drop = Some(if granted { Change::Released } else { Change::Refused });
        self.engine.shares.as_ref().filter(|_| granted)?.note(&self.charge, Change::Granted);
        Some(self)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        match self.on_drop.zip(self.engine.shares.as_ref()) {
            Some((change, shares)) => shares.note(&self.charge, change),
            None => _ = self.engine.memory.run_one(Operation::Refund { mark: 0 }, &self.charge),
        }
        if matches!(self.on_drop, None | Some(Change::Released)) {
            self.engine.queues.wake(self.charge.counter);
        }
    }
}
