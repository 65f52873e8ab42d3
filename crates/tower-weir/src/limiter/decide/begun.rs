use futures_util::future::BoxFuture;

use crate::limiter::outcome::{Allowed, Denied};

/// A decision that has gone as far as it can without waiting, so that one in memory needs no future.
pub(crate) enum Begun {
    Decided(Result<Allowed, Denied>),
    Waiting(BoxFuture<'static, Result<Allowed, Denied>>),
}

impl Begun {
    pub(crate) async fn finish(self) -> Result<Allowed, Denied> {
        match self {
            Self::Decided(result) => result,
            Self::Waiting(result) => result.await,
        }
    }
}
