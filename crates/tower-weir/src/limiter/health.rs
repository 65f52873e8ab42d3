//! Whether limits are being enforced, and if not, why.

use std::fmt;

use super::engine::Engine;
use crate::{
    observe::{Problem, Reason},
    store::redis::{ServerHealth, ServerState},
};

/// Whether a [`Limiter`](crate::Limiter) is enforcing its limits. `Display` says what is wrong.
///
/// ```
/// # let limiter = tower_weir::Limiter::in_memory();
/// let health = limiter.health();
/// assert!(health.is_ok(), "{health}");
/// ```
#[derive(Clone, Debug)]
pub struct Health {
    servers: Vec<ServerHealth>,
    problems: Vec<Problem>,
    pending: usize,
}

impl Health {
    pub(super) fn of(engine: &Engine) -> Self {
        let servers = engine.remote.as_ref().map(|remote| remote.store.health()).unwrap_or_default();
        let recoveries = servers.iter().map(|server| server.last_recovery);
        let last_proof = recoveries.chain([*engine.last_ping.lock()]).max().flatten();
        let mut problems = engine.problems.recent();
        // A write that has succeeded since shows that a server's error is over.
        problems.retain(|problem| match problem.reason {
            Reason::Store(kind) if kind.blames_server() => {
                last_proof.is_none_or(|proof| proof < problem.last_seen)
            }
            _ => true,
        });
        Self { servers, problems, pending: engine.pending() }
    }

    /// Whether no server is down and there is no [problem](Self::problems). A limiter that has not been
    /// used yet is ok; [`ping`](crate::Limiter::ping) tries it.
    pub fn is_ok(&self) -> bool {
        self.problems.is_empty() && self.down().next().is_none()
    }

    /// Each Redis primary. It is empty for a limiter in memory.
    pub fn servers(&self) -> &[ServerHealth] {
        &self.servers
    }

    /// What has kept a limit from being enforced in the last five seconds. A server's error is left out
    /// once the server has taken a write again.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// How many things have yet to reach Redis: each counter's usage or block from an outage, and each settlement, freed
    /// slot, shadow charge and lease. [`flush`](crate::Limiter::flush) waits for them.
    pub fn owed(&self) -> usize {
        self.pending
    }

    fn down(&self) -> impl Iterator<Item = &ServerHealth> {
        self.servers.iter().filter(|server| server.state() == ServerState::Down)
    }
}

/// `ok`, or a line for each thing that is wrong.
impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_ok() {
            return f.write_str("ok");
        }
        let describe = |server: &ServerHealth| match server.last_error() {
            Some(error) => format!("{} is down: {error}", server.name()),
            None => format!("{} is down", server.name()),
        };
        let lines = self.down().map(describe).chain(self.problems.iter().map(Problem::to_string));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
