//! The log, on standard error. It never holds a request up: lines that nobody reads in time are dropped.

use std::{
    io::{IsTerminal, stderr},
    time::Instant,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, callsite::Identifier};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, Layer, filter::LevelFilter, layer::Context, prelude::*};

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
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let log = tracing_subscriber::registry()
        .with(filter)
        .with(Cap { start: Instant::now(), counts: Mutex::default() });
    match format {
        Format::Text => log.with(lines.with_ansi(stderr().is_terminal()).with_target(false)).init(),
        Format::Json => log.with(lines.json().flatten_event(true)).init(),
    }
    guard
}

/// Keeps a line that comes with every request from flooding the log.
struct Cap {
    start: Instant,
    /// For each statement, the latest second and its lines in that.
    counts: Mutex<HashMap<Identifier, (u64, u32)>>,
}

impl<S: Subscriber> Layer<S> for Cap {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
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
