//! The application's function for thresholds.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use super::event::Threshold;

const TIMEOUT: Duration = Duration::from_secs(60);

/// What a hook for thresholds can return: `()`, or a `Result` whose error has the event announced again.
pub trait HookResult {
    /// The failure's text, if it is one.
    fn failure(self) -> Option<String>;
}

impl HookResult for () {
    fn failure(self) -> Option<String> {
        None
    }
}

impl<T, E: fmt::Display> HookResult for Result<T, E> {
    fn failure(self) -> Option<String> {
        self.err().map(|error| error.to_string())
    }
}

#[derive(Clone)]
pub(in crate::limiter) struct Hook {
    function: Arc<dyn Fn(Threshold) -> BoxFuture<'static, Option<String>> + Send + Sync>,
    /// While this is false, no limit has thresholds, and Redis is not asked for the events that other instances have left.
    pub(in crate::limiter) is_in_use: Arc<AtomicBool>,
}

impl Hook {
    pub(in crate::limiter) fn new<F>(hook: impl Fn(Threshold) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: HookResult> + Send + 'static,
    {
        let function = Arc::new(move |event| hook(event).map(HookResult::failure).boxed());
        Self { function, is_in_use: Arc::new(AtomicBool::new(true)) }
    }

    /// Returns why it failed, if it did.
    pub(super) async fn call(&self, event: Threshold) -> Option<String> {
        let call = AssertUnwindSafe(async { (self.function)(event).await }).catch_unwind();
        match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(failure)) => failure,
            Ok(Err(_)) => Some("it panicked".to_owned()),
            Err(_) => Some(format!("it took over {TIMEOUT:?}")),
        }
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}
