//! Results that are usually at hand, and sometimes need waiting for.

use futures_util::future::{BoxFuture, join_all};
use smallvec::SmallVec;

/// Lets the common case, which needs no waiting, skip the allocation of a future.
pub(crate) enum Eventually<T> {
    Now(T),
    Later(BoxFuture<'static, T>),
}

impl<T: Send + 'static> Eventually<T> {
    pub(crate) fn later(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self::Later(Box::pin(future))
    }

    pub(crate) async fn get(self) -> T {
        match self {
            Self::Now(value) => value,
            Self::Later(future) => future.await,
        }
    }

    pub(crate) fn map<U: Send + 'static>(self, f: impl FnOnce(T) -> U + Send + 'static) -> Eventually<U> {
        match self {
            Self::Now(value) => Eventually::Now(f(value)),
            Self::Later(future) => Eventually::later(async move { f(future.await) }),
        }
    }

    pub(crate) fn and_then<U: Send + 'static>(
        self,
        f: impl FnOnce(T) -> Eventually<U> + Send + 'static,
    ) -> Eventually<U> {
        match self {
            Self::Now(value) => f(value),
            Self::Later(future) => Eventually::later(async move { f(future.await).get().await }),
        }
    }

    /// All the results, in order. Those that need waiting for are awaited side by side.
    pub(crate) fn all(mut items: impl Iterator<Item = Self>) -> Eventually<SmallVec<[T; 1]>> {
        let mut values = SmallVec::new();
        while let Some(item) = items.next() {
            if let Self::Now(value) = item {
                values.push(value);
                continue;
            }
            let rest = join_all([item].into_iter().chain(items).map(Self::get));
            return Eventually::later(async move { values.into_iter().chain(rest.await).collect() });
        }
        Eventually::Now(values)
    }
}
