//! The log, on standard error. It never holds a request up: lines that nobody reads in time are dropped. Only lines with
//! usage in them are written directly, as they are the sole record of what a customer was served.

use std::{
    io::{IsTerminal, stderr},
    time::Instant,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tower_weir::internal::USAGE_TARGET;
use tracing::{Event, Level, Metadata, Subscriber, callsite::Identifier, subscriber::Interest};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, LevelFilter, filter_fn},
    fmt,
    layer::{Context, Filter},
    prelude::*,
};

const QUEUED_LINES: usize = 4096;
/// For each statement that logs at INFO or above.
const LINES_A_SECOND: u32 = 100;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Dropping the result writes out the last lines, or gives up on them after a second.
pub(crate) fn start(format: Format) -> WorkerGuard {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(stderr());
    // The subscriber would report a full queue with `eprintln!`, which can block or panic.
    let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
    let usage = fmt::layer().with_writer(stderr).log_internal_errors(false);
    let (lines, usage) = match format {
        Format::Text => (
            lines.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
            usage.with_ansi(false).boxed(),
        ),
        Format::Json => (lines.json().flatten_event(true).boxed(), usage.json().flatten_event(true).boxed()),
    };
    let is_usage = |metadata: &Metadata<'_>| metadata.target() == USAGE_TARGET;
    let is_other = filter_fn(move |metadata| !is_usage(metadata)).with_max_level_hint(LevelFilter::TRACE);
    let cap = Cap { start: Instant::now(), counts: Mutex::default() };
    let lines = lines.with_filter(is_other.and(filter).and(cap));
    let usage = usage.with_filter(filter_fn(is_usage).with_max_level_hint(LevelFilter::ERROR));
    tracing_subscriber::registry().with(vec![lines.boxed(), usage.boxed()]).init();
    guard
}

/// Keeps a line that comes with every request from flooding the log.
struct Cap {
    start: Instant,
    /// For each statement, the latest second and its lines in that.
    counts: Mutex<HashMap<Identifier, (u64, u32)>>,
}

impl<S: Subscriber> Filter<S> for Cap {
    fn enabled(&self, _: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        true
    }

    fn callsite_enabled(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::always()
    }

    /// Without this, the other filters' levels would not be known, and every request would ask whether to log.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::TRACE)
    }

    fn event_enabled(&self, event: &Event<'_>, _: &Context<'_, S>) -> bool {
        // Whoever asks for DEBUG wants all of it.
        if *event.metadata().level() > Level::INFO {
            return true;
        }
        let now = self.start.elapsed().as_secs();
        let mut counts = self.counts.lock();
        let (second, lines) = counts.entry(event.metadata().callsite()).or_default();
        (*second, *lines) = (now, if *second == now { lines.saturating_add(1) } else { 1 });
        let is_under = *lines <= LINES_A_SECOND;
        drop(counts);
        if !is_under {
            metrics::counter!("weir_log_lines_capped_total").increment(1);
        }
        is_under
    }
}
