//! Keeps a line that could come with every request from flooding the log.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Lets one log line through in each interval.
#[derive(Debug)]
#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
pub struct LogInterval {
    interval: Duration,
    last_line: Mutex<Option<Instant>>,
}

#[cfg_attr(not(feature = "toml"), allow(unreachable_pub))]
impl LogInterval {
    /// The usual interval, of 30 seconds.
    pub const fn new() -> Self {
        Self::of(Duration::from_secs(30))
    }

    /// Another interval.
    pub const fn of(interval: Duration) -> Self {
        Self { interval, last_line: Mutex::new(None) }
    }

    /// Whether a line may be written now. If so, the next interval starts.
    pub fn is_due(&self) -> bool {
        let mut last_line = self.last_line.lock();
        let is_due = last_line.is_none_or(|last| last.elapsed() >= self.interval);
        if is_due {
            *last_line = Some(Instant::now());
        }
        is_due
    }
}

impl Default for LogInterval {
    fn default() -> Self {
        Self::new()
    }
}
