//! Sends one sum of the backlog. One that may have run is never sent again, as charging twice would be worse than losing it.

use std::{borrow::Cow, sync::Arc};

use tokio::time::Instant;

use super::{backlog::Late, standing::Standing};
use crate::{
    model::StoreErrorKind,
    store::redis::{Caller, Failure, RedisStore},
};

struct Sending {
    standing: Arc<Standing>,
    late: Late,
    /// What a drop would mean now.
    end: End,
}

enum End {
    Arrived,
    NotRun,
    /// Its fixed window has ended, and nobody will ask for that count.
    Dropped,
    Lost(Cow<'static, str>),
}

/// The sum is in Redis's queue by the first poll. Says whether it has left the backlog.
pub(super) fn send(
    store: &Arc<RedisStore>,
    standing: &Arc<Standing>,
    late: Late,
    deadline: Instant,
) -> impl Future<Output = bool> + Send + use<> {
    let (store, mut sending) =
        (store.clone(), Sending { standing: standing.clone(), late, end: End::NotRun });
    async move {
        let Sending { standing, late, end } = &mut sending;
        let quota = late.charge.quota();
        if !quota.follows_a_bill() && standing.clock.wall_ms() >= quota.window(late.made.first).end {
            *end = End::Dropped;
            return true;
        }
        *end = End::Lost("its runtime ended; call `Limiter::flush` before the process exits".into());
        *end = match store
            .run(late.operation(), [late.charge.clone()].into(), deadline, Caller::Background)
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
        let Self { standing, late: Late { charge, made, serial, is_refund }, end } = self;
        if let End::Lost(cause) = end {
            if !*is_refund && standing.clock.wall_ms() < charge.quota().window(made.first).end {
                standing.count_unsent(charge, charge.cost as i64);
            }
            standing.problems.settlement_lost(&charge.limit, &charge.key, cause);
        }
        // The standing has heard of one that has arrived, and the next may be on its way already.
        if !matches!(end, End::Arrived) {
            standing.with_backlog(|backlog| backlog.finish(charge, *serial, matches!(end, End::NotRun)));
        }
    }
}
