//! Results that are usually at hand, and sometimes need waiting for.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use futures_util::future::{BoxFuture, join_all};
use smallvec::SmallVec;
use tokio::runtime::Handle;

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

/// Runs `work` up to its first wait here, so that whatever it queues keeps its place in line, and
/// leaves the rest to a task. Outside a runtime, the rest is dropped.
pub(crate) fn detach(work: impl Future<Output = ()> + Send + 'static) {
    let mut work = Box::pin(work);
    if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn(work);
    }
}

/// A future that a task finishes, if it is dropped before its end.
pub(crate) struct Unstoppable<T: Send + 'static>(Option<BoxFuture<'static, T>>);

impl<T: Send> Unstoppable<T> {
    pub(crate) fn new(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Some(Box::pin(work)))
    }
}

impl<T: Send> Future for Unstoppable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Some(work) = &mut self.0 else { return Poll::Pending };
        let result = ready!(work.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(result)
    }
}

impl<T: Send> Drop for Unstoppable<T> {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(work);
        }
    }
}
