//! A checked set of rules, and which of them a request matches.

use std::sync::Arc;

use http::Method;
use smallvec::SmallVec;

use super::{
    exempt::Exemptions,
    path::Paths,
    route::Route,
    rule::{Mode, Rule},
    style::Styles,
};
use crate::extract::ClientIp;

#[derive(Debug, Default)]
pub(super) struct Set {
    pub(super) entries: Vec<Entry>,
    /// The places of the entries that have no paths.
    pub(super) everywhere: Vec<usize>,
    pub(super) paths: Paths,
    pub(super) exemptions: Exemptions,
    pub(super) client_ip: ClientIp,
    pub(super) styles: Styles,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) rule: Arc<Rule>,
    pub(super) route: Route,
    /// Places in the set.
    pub(super) replaces: Vec<usize>,
}

pub(super) struct Match<'a> {
    pub(super) place: usize,
    pub(super) pattern: Option<&'a str>,
    /// Whether every reading of the path and method matches, as a replacement needs.
    pub(super) beyond_doubt: bool,
}

impl Set {
    /// The entries whose route matches, in the order they were added.
    pub(super) fn matches(&self, method: &Method, path: &str) -> SmallVec<[Match<'_>; 4]> {
        let everywhere = self.everywhere.iter().map(|&place| (place, None, true));
        let by_path =
            self.paths.find(path).into_iter().map(|hit| (hit.owner, Some(hit.pattern), hit.in_every_reading));
        let matched = everywhere.chain(by_path).filter_map(|(place, pattern, in_every_reading)| {
            let entry = &self.entries[place];
            let exactly = entry.route.covers(method).filter(|_| entry.rule.mode != Mode::Off)?;
            Some(Match { place, pattern, beyond_doubt: exactly && in_every_reading })
        });
        let mut matches: SmallVec<[_; 4]> = matched.collect();
        matches.sort_unstable_by_key(|found| found.place);
        matches
    }

    /// The places that `found` leaves out, unless it is skipped.
    pub(super) fn replaced_by(&self, found: &Match<'_>) -> &[usize] {
        let entry = &self.entries[found.place];
        if found.beyond_doubt && entry.rule.mode == Mode::Enforce { &entry.replaces } else { &[] }
    }
}
