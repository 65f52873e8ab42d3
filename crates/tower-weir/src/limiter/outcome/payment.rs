//! What one limit has charged a request, until that is settled.

use std::mem::discriminant;

use parking_lot::Mutex;

use super::usage::Usage;
use crate::{
    algorithm::Reading,
    limiter::{account::Account, engine::Engine, settle::Settling},
    model::{Algorithm, Charge},
};

/// Beyond so many, a long stream's extensions are joined. A refund then finds their units in the latest's place.
const EXTENSIONS_APART: usize = 32;

pub(super) struct Payment {
    pub(super) usage: Usage,
    pub(super) account: Account,
    /// What has been paid since. It is `None` once the payment is settled.
    extensions: Mutex<Option<Vec<Payment>>>,
}

impl Payment {
    #[inline(always)]
    pub(super) fn new(charge: Charge, reading: Reading, account: Account) -> Self {
        Self {
            usage: Usage::new(charge, reading, &account),
            account,
            extensions: Mutex::new(Some(Vec::new())),
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.extensions.lock().is_none()
    }

    /// Adds a payment for the same request. If the real cost has been given meanwhile, it goes back.
    pub(super) fn extend(&self, engine: &Engine, more: Self) {
        let mut extensions = self.extensions.lock();
        let Some(extensions) = &mut *extensions else {
            more.settle(engine, 0);
            return;
        };
        let is_long = extensions.len() >= EXTENSIONS_APART;
        match extensions.last_mut().filter(|last| is_long && last.is_like(&more)) {
            Some(Self { usage, .. }) => {
                let credits_taken = usage.reading.credits_taken + more.usage.reading.credits_taken;
                usage.charge = more.usage.charge.clone().cost(usage.cost() + more.usage.cost());
                usage.reading = Reading { credits_taken, ..more.usage.reading };
            }
            None => extensions.push(more),
        }
    }

    /// Corrects it and its extensions to the real `cost`, once. A refund undoes the latest first.
    pub(super) fn settle(&self, engine: &Engine, cost: u64) -> Settling {
        let Some(extensions) = self.extensions.lock().take() else { return Settling::Unneeded };
        let all = || std::iter::once(self).chain(&extensions);
        let (mut paid, mut left, mut last) =
            (all().map(|one| u128::from(one.usage.cost())).sum::<u128>(), cost, Settling::Unneeded);
        for Self { usage, account, .. } in all().rev() {
            paid -= u128::from(usage.cost());
            let own = u128::from(left).saturating_sub(paid) as u64;
            left -= own;
            match engine.settle(&usage.charge, &usage.reading, account, own) {
                Settling::Unneeded => {}
                settling => last = settling,
            }
            if own < usage.cost() {
                engine.queues.wake(&usage.charge);
            }
        }
        last
    }

    /// Whether a settlement of the two would go to the same place.
    fn is_like(&self, other: &Self) -> bool {
        let quota = self.usage.charge.quota();
        let window = |one: &Self| {
            (quota.algorithm() == Algorithm::FixedWindow).then(|| quota.window(one.usage.reading.mark))
        };
        discriminant(&self.account) == discriminant(&other.account)
            && self.usage.limit().is_like(other.usage.limit())
            && window(self) == window(other)
    }
}
