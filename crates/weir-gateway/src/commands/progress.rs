//! A count that rises on standard error while a command works, if that is a terminal.

use std::{
    io::{IsTerminal, Write, stderr},
    time::{Duration, Instant},
};

/// Dropping this clears its line.
pub(super) struct Progress {
    what: &'static str,
    /// This is `None` if nobody is watching.
    next_update: Option<Instant>,
}

impl Progress {
    pub(super) fn new(what: &'static str) -> Self {
        Self { what, next_update: stderr().is_terminal().then(Instant::now) }
    }

    pub(super) fn show(&mut self, count: u64) {
        if self.next_update.is_some_and(|time| Instant::now() >= time) {
            self.next_update = Some(Instant::now() + Duration::from_millis(200));
            let _ = write!(stderr(), "\r{count} {}", self.what);
        }
    }

    /// Makes room for other output.
    pub(super) fn clear(&self) {
        if self.next_update.is_some() {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
