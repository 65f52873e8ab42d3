//! Every way in which an adjustment is given up. The usage of a long quota then goes to the log, so that `weir recover`
//! can load it. Lines are written outside the backlog's lock, as a slow log must not hold up every decision.

use smallvec::SmallVec;

use super::{
    adjustment::Adjustment,
    backlog::{Backlog, Full, Id},
    local_state::LocalState,
};
use crate::{
    limiter::pending_usage::PendingUsage,
    model::{Made, OnceId, StoreError},
};

const AT_EXIT: &str =
    "the process ended before Redis had it, as Redis was away or `Limiter::flush` was not called";
pub(super) const UNKNOWN_RESULT: &str = "its call got no answer, and may have run";

impl LocalState {
    pub(super) fn report_full(&self, Full(adjustment): Full) {
        let cause = "the backlog is full; raise `max_memory`, in [store] or on the builder";
        let serial = self.with_backlog(Backlog::next_serial);
        self.report_lost(serial, &adjustment, false, cause);
    }

    /// Gives up an adjustment that is in flight. Its waiter gets the `error`.
    pub(super) fn give_up_in_flight(
        &self,
        id: Id,
        is_in_doubt: bool,
        error: Option<&StoreError>,
        cause: &'static str,
    ) {
        // It leaves the backlog last, so that a flush does not end before the loss is logged.
        let Some(adjustment) = self.with_backlog(|backlog| backlog.in_flight(id).map(|one| one.copy()))
        else {
            return;
        };
        self.report_lost(id.1, &adjustment, is_in_doubt, cause);
        if let Some(mut adjustment) = self.with_backlog(|backlog| backlog.finish(id)) {
            adjustment.postpone(error);
        }
    }

    /// Logs the call of an adjustment that is in flight as in doubt, and leaves the adjustment where it is.
    pub(super) fn report_doubt(&self, id: Id) {
        if let Some(adjustment) = self.with_backlog(|backlog| backlog.in_flight(id).map(|one| one.copy())) {
            let mut usage = self.usage_of(id.1, &adjustment, true);
            usage.truncate(1);
            self.log(&adjustment, &usage, UNKNOWN_RESULT);
        }
    }

    /// Drops an adjustment whose units no longer count.
    pub(super) fn drop_expired(&self, id: Id) {
        self.with_backlog(|backlog| {
            // Nobody will ask for the count of a long period that has ended, so that is no loss.
            if let Some(lost) = backlog.finish(id).filter(|adjustment| !adjustment.limit.quota().catches_up())
            {
                self.problems.settlement_lost(&lost.limit, &lost.key, "its window ended first");
            }
        });
    }

    /// The usage that is in the backlog.
    pub(crate) fn pending_usage(&self) -> Vec<PendingUsage> {
        self.with_backlog(|backlog| {
            backlog
                .all()
                .flat_map(|(serial, one, is_in_flight)| self.usage_of(serial, one, is_in_flight))
                .collect()
        })
    }

    /// Logs the backlog's usage, and goes on trying to send it. Each entry gets the id of its line, so it counts once even
    /// if it is both sent and recovered.
    pub(crate) fn log_pending_usage(&self) {
        let mut usage = Vec::new();
        self.with_backlog(|backlog| {
            for (serial, adjustment, is_in_flight) in backlog.all().filter(|(_, one, _)| !one.is_logged) {
                let its_usage = self.usage_of(serial, adjustment, is_in_flight);
                if let Some(PendingUsage { id, .. }) = its_usage.first() {
                    adjustment.once = Some(Box::new(*id));
                    adjustment.is_logged = true;
                }
                usage.extend(its_usage);
            }
        });
        let now = self.clock.wall_ms();
        usage.iter().for_each(|usage| usage.log("a flush gave up waiting for Redis", now));
    }

    /// Empties the backlog into the log, and returns how many sums of usage it had.
    pub(crate) fn give_up(&self) -> usize {
        let left = self.with_backlog(|backlog| {
            let left = Vec::from_iter(
                backlog.all().map(|(serial, one, is_in_flight)| (serial, one.copy(), is_in_flight)),
            );
            backlog.drain();
            left
        });
        for (serial, adjustment, is_in_flight) in &left {
            self.report_lost(*serial, adjustment, *is_in_flight, AT_EXIT);
        }
        left.iter().filter(|(_, adjustment, _)| adjustment.limit.quota().catches_up()).count()
    }

    fn report_lost(&self, serial: u64, adjustment: &Adjustment, is_in_doubt: bool, cause: &'static str) {
        let quota = adjustment.limit.quota();
        // The units still count in this instance, until Redis next answers.
        if adjustment.units > 0
            && quota.is_long_window()
            && self.clock.wall_ms() < quota.window(adjustment.made.first).end
        {
            self.last_known.add_unsent(&adjustment.to_call().1, adjustment.units);
        }
        self.log(adjustment, &self.usage_of(serial, adjustment, is_in_doubt), cause);
    }

    fn log(&self, adjustment: &Adjustment, usage: &[PendingUsage], cause: &'static str) {
        self.problems.settlement_lost(&adjustment.limit, &adjustment.key, cause);
        if !adjustment.is_logged {
            usage.iter().for_each(|usage| usage.log(cause, self.clock.wall_ms()));
        }
    }

    /// A charge in doubt is taken to have run, which favours the customer. So it is followed by a certain refund of the
    /// units that nobody was served.
    fn usage_of(
        &self,
        serial: u64,
        adjustment: &Adjustment,
        is_in_doubt: bool,
    ) -> SmallVec<[PendingUsage; 2]> {
        let Adjustment { limit, key, units, unserved, made, once, .. } = adjustment;
        let id = once
            .as_deref()
            .copied()
            .unwrap_or_else(|| OnceId::new(&format!("{:016x}-{serial}", self.instance)));
        let usage = |units: i64, made: Made, is_in_doubt: bool| {
            let is_listed = units != 0 && limit.quota().catches_up();
            is_listed.then(|| PendingUsage {
                id,
                limit: self.newest_limit(limit, key, made),
                key: key.clone(),
                units,
                made,
                is_in_doubt,
            })
        };
        // A call with an id is safe to repeat, so it does not matter whether it ran.
        let call = usage(units + *unserved as i64, *made, is_in_doubt && once.is_none());
        call.into_iter().chain(usage(-(*unserved as i64), Made::at(made.first), false)).collect()
    }
}

impl Drop for LocalState {
    fn drop(&mut self) {
        self.give_up();
    }
}
