//! Decides which of the tenants that wait for a pool of slots gets the next free one.
//!
//! The store only says whether a tenant is within its share, and under a flood every waiting tenant is. So the tenants that hold
//! the least for their weight ask first.

use super::{
    engine::Engine,
    queues::{Contender, is_for_pool_of_slots},
};
use crate::{model::Charge, store::Operation};

/// The slots that the tenant holds on this instance, for each unit of its weight.
fn load(engine: &Engine, contender: &Contender) -> f64 {
    let charge = &contender.charge;
    let held = match engine.slots.holdings.as_ref().filter(|_| !charge.limit.is_per_instance()) {
        Some(holdings) => holdings.held_for(charge),
        None => engine.memory.run_one(Operation::Peek, charge).1.used,
    };
    (held as f64 + contender.fraction * charge.cost as f64) / f64::from(charge.weight())
}

/// Whether the tenant of `charge` should let others ask first. The lighter half of the tenants ask, so that one which
/// waits for something else too does not leave slots idle.
pub(super) fn should_yield(engine: &Engine, charge: &Charge) -> bool {
    if !is_for_pool_of_slots(charge) {
        return false;
    }
    let contenders = engine.queues.contenders(charge);
    let Some(own) = contenders.iter().find(|one| one.charge.asker() == charge.asker()) else { return false };
    let own_load = load(engine, own);
    let is_lighter =
        |other: &&Contender| other.charge.asker() != charge.asker() && load(engine, other) < own_load;
    contenders.iter().filter(is_lighter).count() >= (contenders.len() / 2).max(1)
}
