//! Forgives the debt of a key whose own quota has been taken away.

use super::{
    handle::Limiter,
    tasks::{self, Priority},
};
use crate::{
    algorithm::Reading,
    model::Charge,
    store::{Operation, redis::Caller},
};

impl Limiter {
    /// Cuts what the key has used down to the charge's quota, without waiting.
    pub(crate) fn forgive_debt(&self, charge: Charge) {
        // A live override may still allow the key more.
        let in_force = self.attempt([charge].into()).charges[0].clone_in_force();
        let limit = in_force.limit.clone().max_debt(0);
        // Any write under a cap stores the capped level, and a refund of nothing changes nothing else.
        let (operation, charge) = (Operation::Refund { tag: Reading::LATEST }, in_force.under(limit).cost(0));
        let Some(remote) = self.engine().remote_for(&charge).cloned() else {
            self.engine().memory.run_one(operation, &charge);
            return;
        };
        let Some(ticket) = self.engine().tasks.admit(Priority::Required) else { return };
        let store = remote.store.clone();
        let work = async move {
            if let Err(failure) = remote.run(operation, charge.into(), Caller::Background).await {
                remote.report(failure);
            }
            drop(ticket);
        };
        tasks::start(work, || store.runtime());
    }
}
