//! Waiting for a turn, for calls that go out.

use std::time::Duration;

use super::turn::{self, MaxWait};
use crate::{
    limiter::{
        attempt::Attempt,
        decide::Begun,
        handle::Limiter,
        outcome::{Allowed, Denied, Related},
    },
    model::{Algorithm, Charge, Charges, FailurePolicy, Key, Limit},
};

impl Limiter {
    /// Waits until `key` has room under `limit`, and then charges it one unit.
    ///
    /// Waiters are served in order within an instance. Dropping one costs nothing, so put a timeout around it if
    /// you need one. It also waits out a leaky bucket's [delay](Allowed::delay). If Redis fails, the instances that
    /// were lately making such calls divide the rate among them, under the open policy too.
    ///
    /// ```
    /// # use tower_weir::{Key, Limit, Limiter, Quota};
    /// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
    /// # let limiter = Limiter::in_memory();
    /// let github = Limit::new("github", Quota::per_hour(5000));
    /// limiter.until_ready(&github, &Key::global()).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the charge can never fit, or the store failed and the policy is closed.
    pub async fn until_ready(&self, limit: &Limit, key: &Key) -> Result<Allowed, Denied> {
        self.until_all_ready([Charge::new(limit, key)]).await
    }

    /// Waits as [`until_ready`](Self::until_ready) does until all the charges fit at once, and makes them.
    ///
    /// # Errors
    ///
    /// As for `until_ready`.
    pub fn until_all_ready<I: IntoIterator<Item = Charge>>(
        &self,
        charges: I,
    ) -> impl Future<Output = Result<Allowed, Denied>> + Send + use<'_, I> {
        let asked = Charges::from_iter(charges);
        let terms = move || -> Charges {
            self.attempt(asked.clone())
                .merged()
                .charges
                .into_iter()
                .map(|charge| self.going_out(charge))
                .collect()
        };
        async move {
            let receipt = turn::wait(&self.engine, terms(), &terms, MaxWait::Endless).await?;
            let allowed = Allowed::new(receipt, Related::default());
            if !allowed.delay().is_zero() {
                tokio::time::sleep(allowed.delay()).await;
            }
            Ok(allowed)
        }
    }

    fn going_out(&self, mut charge: Charge) -> Charge {
        if self.engine.policy_of(&charge.limit) == FailurePolicy::Open {
            charge.limit = charge.limit.on_failure(FailurePolicy::Local);
        }
        // A leaky bucket's own queue is paid for in advance, and no block reaches it. One place in it is enough to
        // keep the calls evenly spaced.
        if charge.quota().algorithm() == Algorithm::LeakyBucket {
            charge.limit = charge.limit.with_queue_of_at_most(2 * charge.cost);
        }
        charge
    }
}

impl Attempt<'_> {
    /// Shortens the `max_waits`, and the queue of each leaky bucket, so that together they take no longer than `patience`.
    pub(crate) fn hold_at_most(&mut self, patience: Duration, max_waits: &mut [(usize, Duration)]) {
        let is_leaky = |charge: &Charge| charge.quota().algorithm() == Algorithm::LeakyBucket;
        let does_both = !max_waits.is_empty() && self.charges.iter().any(is_leaky);
        let each = if does_both { patience / 2 } else { patience };
        max_waits.iter_mut().for_each(|(_, wait)| *wait = each.min(*wait));
        for charge in self.charges.iter_mut().filter(|charge| is_leaky(charge)) {
            let quota = charge.quota();
            let drained = each.div_duration_f64(quota.period()) * quota.limit() as f64;
            charge.limit = charge.limit.with_queue_of_at_most(drained as u64 + charge.cost);
        }
    }

    /// Starts on a request that may wait for some of its charges. `terms` gives them again, in the same order.
    pub(crate) fn wait(
        self,
        terms: impl Fn() -> Charges + Send + Sync + 'static,
        max_wait: MaxWait,
        related: Related,
    ) -> Begun {
        let (engine, charges) = (self.engine.clone(), self.charges);
        Begun::Waiting(Box::pin(async move {
            Ok(Allowed::new(turn::wait(&engine, charges, &terms, max_wait).await?, related))
        }))
    }
}
