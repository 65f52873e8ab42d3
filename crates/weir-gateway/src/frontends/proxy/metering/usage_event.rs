//! Removes the event that OpenAI adds to a stream for its usage, if it was the gateway that asked for it. Clients that did not
//! ask often read the first choice of every event, and this one has none.

use bytes::Bytes;

use super::{
    costs::Costs,
    documents::{Documents, Stop},
};

/// The event takes a few hundred bytes. Whatever is longer than this passes.
const MAX_HELD: usize = 16 << 10;

#[derive(Default)]
pub(super) struct UsageEventFilter {
    /// The start of an event that may be the one to remove.
    held: Vec<u8>,
    /// Whether the rest of the current event passes at once.
    is_passing: bool,
    removed_last_event: bool,
}

impl UsageEventFilter {
    /// Has `documents` read the `input`, and returns the bytes for the client.
    pub(super) fn filter(&mut self, mut input: Bytes, documents: &mut Documents<Costs>) -> Bytes {
        let mut output = Vec::with_capacity(input.len());
        while !input.is_empty() {
            let before = input.clone();
            let stop = documents.read(&mut input);
            self.held.extend_from_slice(&before[..before.len() - input.len()]);
            let tokens = &mut documents.visitor.tokens;
            match stop {
                Stop::EndOfInput => {
                    self.is_passing |= tokens.is_in_ordinary_event() || self.held.len() > MAX_HELD;
                    if !self.is_passing && documents.is_events() {
                        continue;
                    }
                    self.removed_last_event = false;
                }
                Stop::EndOfEvent => {
                    self.removed_last_event = tokens.take_usage_event() && !self.is_passing;
                    self.is_passing = false;
                }
                Stop::LastLineFeed => {}
            }
            let held = std::mem::take(&mut self.held);
            if !self.removed_last_event {
                output.extend(held);
            }
        }
        output.into()
    }

    /// The bytes that are still held when the body ends.
    pub(super) fn finish(self) -> Bytes {
        self.held.into()
    }
}
