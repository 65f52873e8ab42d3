//! The keys that were lately over their slots for certain. Their next refusals get no second look, so a flood costs Redis one
//! call for each request.

use crate::model::CounterId;

/// A client that obeys `Retry-After` gets a second look again.
const KEPT_MS: u64 = 900;
/// A key that another pushes out only costs a few more calls.
const PLACES: usize = 1024;

pub(super) struct Refusals(Box<[Option<(CounterId, u64)>]>);

impl Refusals {
    pub(super) fn new() -> Self {
        Self(vec![None; PLACES].into())
    }

    pub(super) fn note(&mut self, counter: CounterId, now: u64) {
        self.0[counter.shard(PLACES)] = Some((counter, now + KEPT_MS));
    }

    pub(super) fn has(&self, counter: CounterId, now: u64) -> bool {
        self.0[counter.shard(PLACES)].is_some_and(|(known, until)| known == counter && now < until)
    }
}
