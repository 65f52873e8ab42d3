//! What a request costs in a rules file: an amount for its path, and where the response has the true cost.

use std::fmt;

use http::{HeaderName, request::Parts};

use super::path::{Paths, Pattern};
use crate::model::ConfigError;

/// Costs by path pattern.
#[derive(Debug, Default)]
pub(crate) struct PathCosts {
    /// Each pattern's owner is the index of its cost.
    paths: Paths,
    costs: Vec<u64>,
}

impl PathCosts {
    pub(crate) fn add(&mut self, pattern: &str, cost: u64) -> Result<(), ConfigError> {
        let pattern = Pattern::parse(pattern)?;
        if self.paths.all().any(|(_, known)| known.has_same_paths(&pattern)) {
            return Err(ConfigError::new("two entries stand for the same paths; remove one"));
        }
        self.paths.add(self.costs.len(), pattern)?;
        self.costs.push(cost);
        Ok(())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = u64> {
        self.costs.iter().copied()
    }

    /// The cost of the most specific pattern that matches, or else the `usual` one. If only some servers would read the path
    /// as a pattern's, that pattern can raise the cost but not lower it.
    pub(super) fn of(&self, request: &Parts, usual: u64) -> u64 {
        let hits = self.paths.find(request);
        let certain = hits.iter().filter(|hit| hit.in_every_reading);
        let best = certain.max_by_key(|hit| self.paths.pattern(hit.pattern).specificity());
        let cost = best.map_or(usual, |hit| self.costs[hit.owner]);
        let possible = hits.iter().filter(|hit| !hit.in_every_reading);
        possible.map(|hit| self.costs[hit.owner]).fold(cost, u64::max)
    }
}

/// Where the gateway finds what a response really cost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CostSource {
    /// In this header or trailer.
    Header(HeaderName),
    /// In the field at this path of a JSON body, which has dots between its names.
    Json(String),
    /// In a language model's counts of tokens.
    Llm(Prices),
}

/// How many units each kind of token costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prices {
    /// For an input token that was not read from the provider's cache.
    pub input: u64,
    /// For an input token that was.
    pub cached: u64,
    /// For an output token.
    pub output: u64,
}

impl CostSource {
    /// The gateway follows a JSON body's paths to this depth.
    pub const MAX_PATH_DEPTH: usize = 8;
    /// It reads so many bytes of each name in a path.
    pub const MAX_NAME_LENGTH: usize = 128;
}

/// As the rules file writes it.
impl fmt::Display for CostSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Json(path) => write!(f, "json:{path}"),
            Self::Llm(Prices { input, cached, output }) => {
                write!(f, "llm at input {input}, cached {cached} and output {output}")
            }
        }
    }
}
