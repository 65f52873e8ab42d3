//! A request's charge on a billing period whose call has had no answer.
//!
//! The request goes on under its failure policy. The backlog notes how much of the cost its caller was served. Once the
//! call is resolved, the difference between that and what Redis counted is sent like any other adjustment.

use std::sync::{Arc, OnceLock};

use super::{
    adjustment::{Adjustment, refund_of},
    backlog::{Backlog, Id},
    local_state::LocalState,
    sender::Sender,
};
use crate::{
    algorithm::Reading,
    limiter::tasks,
    model::{Charge, StoreError},
    store::{
        Operation,
        redis::{Confirmation, Resolution},
    },
};

pub(crate) struct UnconfirmedCharge {
    id: Id,
    /// It is set when the call is resolved, and has a reading if Redis admitted the charge.
    result: OnceLock<Option<Reading>>,
}

impl UnconfirmedCharge {
    /// Notes that the caller is served. It fails if the call has been resolved already.
    pub(super) fn serve(&self, backlog: &mut Backlog) -> bool {
        let Some(adjustment) = self.unresolved(backlog) else { return false };
        adjustment.units += std::mem::take(&mut adjustment.unserved) as i64;
        true
    }

    /// Takes back units that the caller did not use. It fails if the call has been resolved already.
    pub(crate) fn refund(&self, local_state: &LocalState, units: u64) -> bool {
        local_state.with_backlog(|backlog| {
            let Some(adjustment) = self.unresolved(backlog) else { return false };
            adjustment.units -= units as i64;
            adjustment.unserved += units;
            true
        })
    }

    /// What Redis answered, if it admitted the charge.
    pub(crate) fn reading(&self) -> Option<&Reading> {
        self.result.get()?.as_ref()
    }

    /// A charge that did not run is sent again under the same id. Its units must not change while that call is in flight.
    fn unresolved<'a>(&self, backlog: &'a mut Backlog) -> Option<&'a mut Adjustment> {
        backlog.in_flight(self.id).filter(|_| self.result.get().is_none())
    }
}

impl Sender {
    /// Follows the `charge` that had this `position` in a call which failed with `error`. So far nobody is served.
    pub(super) fn follow_charge(
        &self,
        charge: &Charge,
        position: usize,
        confirmation: Confirmation,
        error: StoreError,
    ) -> Arc<UnconfirmedCharge> {
        let charge = charge.clone().made(None);
        let mut adjustment = Adjustment::new(Operation::Force, &charge, self.local_state.clock.wall_ms());
        adjustment.postpone(None);
        adjustment.units = 0;
        adjustment.unserved = charge.cost;
        let id = self.local_state.with_backlog(|backlog| backlog.add_unconfirmed(charge.counter, adjustment));

        let unconfirmed = Arc::new(UnconfirmedCharge { id, result: OnceLock::new() });
        let shared = unconfirmed.clone();
        let sender = self.downgrade();
        let conclude = async move {
            let resolution = confirmation.await;
            let Some(sender) = sender.upgrade() else { return };
            match resolution {
                Resolution::Ran(answer) if answer.admitted => {
                    sender.refund_unserved(&shared, &charge, answer.readings.get(position).copied());
                }
                Resolution::Ran(_) | Resolution::NotRun => {
                    let _ = shared.result.set(None);
                    sender.put_back(id, &error);
                }
                Resolution::Unknown => {
                    sender.local_state.report_doubt(id);
                    sender.refund_unserved(&shared, &charge, None);
                }
            }
            sender.send_waiting(id.0, sender.store.deadline());
        };
        tasks::start(conclude, || self.store.runtime());
        unconfirmed
    }

    /// Takes a charge as made. Without a `reading`, it is not known which credits it took.
    fn refund_unserved(&self, unconfirmed: &UnconfirmedCharge, charge: &Charge, reading: Option<Reading>) {
        let now = self.local_state.clock.wall_ms();
        let added = self.local_state.with_backlog(|backlog| {
            let Some(made) = backlog.finish(unconfirmed.id) else { return Ok(()) };
            let _ = unconfirmed.result.set(reading);
            reading.inspect(|reading| self.local_state.threshold_watch.note_final(charge, reading));
            let reading = reading.unwrap_or(Reading { refund_tag: made.made.first, ..Reading::default() });
            let (operation, refund) = refund_of(charge, &reading, made.unserved);
            let mut refund = Adjustment::new(operation, &refund, now);
            refund.once = made.once;
            refund.is_logged = made.is_logged;
            backlog.add(charge.counter, refund)
        });
        added.unwrap_or_else(|full| self.local_state.report_full(full));
    }
}
