//! One request's slots under one limit. Dropping them frees them, however the request ends.

use std::sync::Arc;

use super::{book::Reply, holdings::Holdings};
use crate::{
    limiter::queues::WaitQueues,
    model::Charge,
    store::{Operation, SlotStatements, memory::MemoryStore},
};

/// What a slot needs in order to free itself.
pub(crate) struct Slots {
    pub(crate) memory: Arc<MemoryStore>,
    pub(crate) holdings: Option<Arc<Holdings>>,
    pub(crate) queues: Arc<WaitQueues>,
}

pub(crate) struct Slot {
    slots: Arc<Slots>,
    charge: Charge,
    place: Place,
    /// In Redis, a pool's slots are also held on their tenant's counter, which is kept right in the same way.
    tenant: Option<Box<Slot>>,
}

/// The numbers are the ids of holdings.
#[derive(Clone, Copy)]
enum Place {
    Memory,
    Asked(u64),
    Held(u64),
    Nowhere,
}

impl Slot {
    pub(crate) fn in_memory(slots: &Arc<Slots>, charge: &Charge) -> Box<Self> {
        Self::new(slots, charge, Place::Memory)
    }

    /// Slots that are about to be asked of Redis, and the statements that must go with the call. If the request
    /// `is_waiting`, a refusal gives it a place in line.
    pub(crate) fn ask(
        slots: &Arc<Slots>,
        charge: &Charge,
        is_waiting: bool,
    ) -> Option<(Box<Self>, SlotStatements)> {
        let holdings = slots.holdings.as_ref()?;
        let (id, mut own) = holdings.ask(&Charge { tenant: None, ..charge.clone() }, is_waiting);
        if let (Some(claimant), Some(tenant)) = (&mut own.claimant, &charge.tenant) {
            // Each tenant's waiters have a place of their own in the pool's line.
            *claimant ^= tenant.counter.shard(1 << 31) as u64;
        }
        let mut slot = Self::new(slots, charge, Place::Asked(id));
        let (tenant_slot, of_tenant) =
            charge.of_tenant().and_then(|own| Self::ask(slots, &own, is_waiting)).unzip();
        slot.tenant = tenant_slot;
        Some((slot, SlotStatements { own, tenant: of_tenant.map(|statements| statements.own) }))
    }

    /// Slots that a failure policy gives out, if what this instance holds already `leaves_room`. Redis is told when it is back.
    pub(crate) fn give(
        slots: &Arc<Slots>,
        charge: &Charge,
        leaves_room: impl FnOnce(u64) -> bool,
    ) -> Option<Box<Self>> {
        let holdings = slots.holdings.as_ref()?;
        let id = holdings.give(&Charge { tenant: None, ..charge.clone() }, leaves_room)?;
        let mut slot = Self::new(slots, charge, Place::Held(id));
        slot.tenant = charge
            .of_tenant()
            .and_then(|own| Some(Self::new(slots, &own, Place::Held(holdings.give(&own, |_| true)?))));
        Some(slot)
    }

    /// Takes in what came of asking, and gives the slots if they were granted.
    pub(crate) fn answered(mut self: Box<Self>, reply: Reply) -> Option<Box<Self>> {
        if let (Place::Asked(id), Some(holdings)) = (self.place, &self.slots.holdings) {
            holdings.answered(&self.charge, id, reply);
            self.place = if reply == Reply::Done { Place::Held(id) } else { Place::Nowhere };
        }
        self.tenant = self.tenant.take().and_then(|tenant| tenant.answered(reply));
        (reply == Reply::Done).then_some(self)
    }

    fn new(slots: &Arc<Slots>, charge: &Charge, place: Place) -> Box<Self> {
        Box::new(Self { slots: slots.clone(), charge: charge.clone(), place, tenant: None })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // The waiter that this wakes must find the tenant's slots free too.
        self.tenant = None;
        match (self.place, &self.slots.holdings) {
            (Place::Memory, _) => _ = self.slots.memory.run_one(Operation::Refund { tag: 0 }, &self.charge),
            (Place::Held(id), Some(holdings)) => holdings.release(&self.charge, id),
            (Place::Asked(id), Some(holdings)) => {
                return holdings.answered(&self.charge, id, Reply::MayHaveRun);
            }
            _ => return,
        }
        self.slots.queues.wake(&self.charge);
    }
}
