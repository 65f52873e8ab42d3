//! Owns the short tasks that no request waits for: leases, shadow charges, freed slots, and decisions whose caller has
//! gone. It bounds their number, and knows when all of them are done.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::future::{self, BoxFuture, Either};
use tokio::{runtime::Handle, sync::Notify, time::timeout};

/// Optional work is refused when this many jobs are pending, which leaves room for the required work.
const MAX_OPTIONAL: usize = 4096;
const MAX_REQUIRED: usize = 32_768;

#[derive(Default)]
pub(crate) struct Tasks {
    tickets: AtomicUsize,
    /// How many flushes are under way.
    flushes: AtomicUsize,
    flush_started: Notify,
}

#[derive(Clone, Copy)]
pub(crate) enum Priority {
    /// Counts stay right without it, so it is dropped first.
    Optional,
    /// Without it, freed slots stay taken until they are next renewed.
    Required,
}

/// A place among the tasks. The work counts as done when this is dropped.
pub(crate) struct Ticket(Arc<Tasks>);

impl Tasks {
    /// A ticket, unless there are too many tasks for work of this priority.
    pub(crate) fn admit(self: &Arc<Self>, priority: Priority) -> Option<Ticket> {
        let bound = match priority {
            Priority::Optional => MAX_OPTIONAL,
            Priority::Required => MAX_REQUIRED,
        };
        (self.pending() < bound).then(|| self.ticket())
    }

    fn ticket(self: &Arc<Self>) -> Ticket {
        self.tickets.fetch_add(1, SeqCst);
        Ticket(self.clone())
    }

    pub(crate) fn pending(&self) -> usize {
        self.tickets.load(SeqCst)
    }

    /// Wraps `work` so that, if its caller drops it, it is finished in the background. Its result then goes to `if_unclaimed`.
    pub(crate) fn finish_if_dropped<T: Send>(
        self: Arc<Self>,
        work: impl Future<Output = T> + Send + 'static,
        if_unclaimed: fn(T),
    ) -> Unstoppable<T> {
        Unstoppable { work: Some(Box::pin(work)), if_unclaimed, tasks: self }
    }

    /// Ends the tasks' waits, until the result is dropped.
    pub(crate) fn start_flush(&self) -> Flushing<'_> {
        self.flushes.fetch_add(1, SeqCst);
        self.flush_started.notify_waiters();
        Flushing(self)
    }
}

pub(crate) struct Flushing<'a>(&'a Tasks);

impl Drop for Flushing<'_> {
    fn drop(&mut self) {
        self.0.flushes.fetch_sub(1, SeqCst);
    }
}

impl Ticket {
    /// Waits for `time`, but not while a flush is under way.
    pub(crate) async fn wait_unless_flushing(&mut self, time: Duration) {
        let flush_started = self.0.flush_started.notified();
        if self.0.flushes.load(SeqCst) == 0 {
            let _ = timeout(time, flush_started).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.tickets.fetch_sub(1, SeqCst);
    }
}

/// Polls `work` once on this thread, so that whatever it queues keeps its order. The rest runs
/// on the caller's runtime, or on the `fallback` if the caller has none.
pub(crate) fn start(
    work: impl Future<Output = ()> + Send + 'static,
    fallback: impl FnOnce() -> Option<Handle>,
) {
    let mut work = Box::pin(work);
    if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        && let Some(runtime) = Handle::try_current().ok().or_else(fallback)
    {
        runtime.spawn(work);
    }
}

/// Polls `work` once on this thread, and returns a future for its result.
pub(crate) fn poll_once<T>(mut work: BoxFuture<'_, T>) -> impl Future<Output = T> {
    match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Either::Left(future::ready(result)),
        Poll::Pending => Either::Right(work),
    }
}

pub(crate) struct Unstoppable<T: Send + 'static> {
    work: Option<BoxFuture<'static, T>>,
    if_unclaimed: fn(T),
    tasks: Arc<Tasks>,
}

impl<T: Send> Future for Unstoppable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let result = ready!(work.as_mut().poll(cx));
        self.work = None;
        Poll::Ready(result)
    }
}

impl<T: Send> Drop for Unstoppable<T> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        // This is never refused, as the queue has already bounded the requests that can end here.
        let ticket = self.tasks.ticket();
        let if_unclaimed = self.if_unclaimed;
        runtime.spawn(async move {
            if_unclaimed(work.await);
            drop(ticket);
        });
    }
}
