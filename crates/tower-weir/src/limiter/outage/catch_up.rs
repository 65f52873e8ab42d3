//! Sends one adjustment from the backlog to Redis. An adjustment that may have run is never sent again, because
//! charging it twice would be worse than losing it.

use std::{borrow::Cow, sync::Arc};

use tokio::time::Instant;

use super::{backlog::Adjustment, local_state::LocalState};
use crate::{
    model::StoreErrorKind,
    store::redis::{Caller, Failure, RedisStore},
};

struct Sending {
    local_state: Arc<LocalState>,
    adjustment: Adjustment,
    /// The result so far, which applies if the future is dropped now.
    end: End,
}

enum End {
    Arrived,
    NotRun,
    /// Its fixed window has ended, and nobody will ask for that count.
    Dropped,
    Lost(Cow<'static, str>),
}

/// The first poll puts the adjustment in the queue for Redis. The future returns whether it has left the backlog.
pub(super) fn send(
    store: &Arc<RedisStore>,
    local_state: &Arc<LocalState>,
    adjustment: Adjustment,
    deadline: Instant,
) -> impl Future<Output = bool> + Send + use<> {
    let store = store.clone();
    let mut sending = Sending { local_state: local_state.clone(), adjustment, end: End::NotRun };
    async move {
        let Sending { local_state, adjustment, end } = &mut sending;
        let quota = adjustment.charge.quota();
        if !quota.is_billing_period()
            && local_state.clock.wall_ms() >= quota.window(adjustment.made.first).end
        {
            *end = End::Dropped;
            return true;
        }
        *end = End::Lost("its runtime ended; call `Limiter::flush` before the process exits".into());
        *end = match store
            .run(adjustment.operation(), [adjustment.charge.clone()].into(), deadline, Caller::Background)
            .await
        {
            Ok(_) => End::Arrived,
            Err(failure) if failure.may_have_run() => End::Lost(
                format!("it may have run, so it is not sent again: {}", failure.into_error()).into(),
            ),
            Err(Failure::NotRun(error)) if error.kind() == StoreErrorKind::BadKey => {
                End::Lost(error.to_string().into())
            }
            Err(_) => End::NotRun,
        };
        !matches!(end, End::NotRun)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        let Self { local_state, adjustment: Adjustment { charge, made, serial, is_refund }, end } = self;
        if let End::Lost(cause) = end {
            if !*is_refund && local_state.clock.wall_ms() < charge.quota().window(made.first).end {
                local_state.count_unsent(charge, charge.cost as i64);
            }
            local_state.problems.settlement_lost(&charge.limit, &charge.key, cause);
        }
        // When an adjustment arrives, `LocalState::on_answer` finishes it, and the entry's next one may already be in
        // flight.
        if !matches!(end, End::Arrived) {
            local_state.with_backlog(|backlog| backlog.finish(charge, *serial, matches!(end, End::NotRun)));
        }
    }
}
