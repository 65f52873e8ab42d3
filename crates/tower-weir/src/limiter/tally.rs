//! One request's charges, from the start of its decision to the end.

use std::sync::Arc;

use super::{
    allowed::Allowed,
    denied::Denied,
    engine::Engine,
    line::{self, Line, Stage},
    reservation::Shadow,
    usage::Usage,
};
use crate::{charge::Charge, error::StoreError, observe};

#[derive(Default)]
pub(crate) struct Tally {
    /// Each on a counter of its own.
    pub(super) lines: Vec<Line>,
    pub(super) is_shadow: bool,
    /// The admission of an enclosing layer, and this layer's shadow rules, for a handler to settle.
    pub(crate) outer: Option<Allowed>,
    pub(crate) shadows: Vec<Shadow>,
}

impl Tally {
    /// Adds a charge on a counter that is not on the tally yet. With an `error`, from looking up its
    /// key or quota, it goes straight to its failure policy.
    pub(crate) fn push(&mut self, charge: Charge, error: Option<StoreError>) {
        if charge.quota().is_unlimited() && error.is_none() {
            return;
        }
        let mut line = Line::new(charge);
        if let Some(error) = error {
            observe::store_error(&error);
            line.fail(error);
        }
        // Most requests have one limit, and `push` would make room for four.
        self.lines.reserve_exact(self.lines.is_empty().into());
        self.lines.push(line);
    }

    /// Adds any charge. Two on one counter become one, under the stricter terms of each.
    pub(super) fn merge(&mut self, charge: Charge) {
        match self.lines.iter_mut().find(|line| line.charge().counter == charge.counter) {
            Some(line) if !charge.quota().is_unlimited() => {
                let known = line.charge();
                let merged = Charge::of(known.limit.stricter(&charge.limit), charge.key);
                line.usage.charge = merged.cost(known.cost + charge.cost);
            }
            _ => self.push(charge, None),
        }
    }

    pub(super) fn in_shadow(self) -> Self {
        Self { is_shadow: true, ..self }
    }

    pub(super) fn usages(&self) -> impl Iterator<Item = &Usage> + Clone {
        self.lines.iter().filter(|line| line.has_reading()).map(|line| &line.usage)
    }

    pub(super) fn conclude(mut self, engine: Arc<Engine>) -> Result<Allowed, Denied> {
        let refused = line::refused(&self.lines);
        if refused {
            self.lines.iter_mut().for_each(|line| engine.give_back(line));
        }
        self.lines.iter().for_each(|line| self.observe(line));
        if !refused {
            return Ok(Allowed(Arc::new((self, engine))));
        }
        // A quota that is known to be exceeded says more than an outage does.
        let closed = self.lines.iter().find(|line| matches!(line.stage, Stage::FailedClosed));
        match closed.and_then(|line| line.error.clone()) {
            Some(error) if !self.usages().any(Usage::is_violated) => Err(Denied::unavailable(error)),
            _ => Err(Denied::over_quota(
                self.lines.into_iter().filter(Line::has_reading).map(|line| line.usage).collect(),
            )),
        }
    }

    fn observe(&self, line: &Line) {
        let (usage, outcome) = (&line.usage, line.outcome());
        usage.limit().observe(self.is_shadow, outcome);
        let (limit, key, outcome) = (usage.limit().name(), usage.key(), outcome.label());
        match (line.refuses(), self.is_shadow) {
            (true, true) => {
                tracing::info!(limit, %key, outcome, "a shadow limit would have denied the request")
            }
            (true, false) => {
                tracing::debug!(limit, %key, outcome, retry_after = ?usage.retry_after(), "request denied")
            }
            (false, _) => {
                tracing::trace!(limit, %key, outcome, remaining = usage.remaining(), "limit checked")
            }
        }
    }
}
