//! Finds the JSON documents in a body: one object, a list of them, one on each line, or one in each server-sent event.

use bytes::{Buf, Bytes};

use super::{
    events::{Events, Piece},
    json::{Scanner, Visitor},
};

/// The bytes of a byte order mark and of blank space, which say nothing about a body's format.
const LEADING: &[u8] = b"\xEF\xBB\xBF \t\r\n";

pub(super) struct Documents<V> {
    pub(super) visitor: V,
    format: Format,
    /// It is `None` after an error, until the next event starts.
    scanner: Option<Scanner>,
    has_malformed: bool,
}

/// The body's first byte decides, as services often give a stream the wrong content type.
enum Format {
    Unknown,
    Json,
    Events(Events),
}

/// Where [`Documents::read`] has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    EndOfInput,
    EndOfEvent,
    /// After the LF of the CRLF that ended the last event.
    LastLineFeed,
}

impl<V: Visitor> Documents<V> {
    pub(super) fn new(visitor: V) -> Self {
        Self { visitor, format: Format::Unknown, scanner: Some(Scanner::new()), has_malformed: false }
    }

    pub(super) fn read_all(&mut self, mut input: Bytes) {
        while self.read(&mut input) != Stop::EndOfInput {}
    }

    /// Takes bytes from the `input`, up to the end of an event.
    pub(super) fn read(&mut self, input: &mut Bytes) -> Stop {
        loop {
            match &mut self.format {
                Format::Unknown => match input.first() {
                    None => return Stop::EndOfInput,
                    Some(byte) if LEADING.contains(byte) => input.advance(1),
                    Some(b'{' | b'[') => self.format = Format::Json,
                    Some(_) => self.format = Format::Events(Events::default()),
                },
                Format::Json => {
                    self.scan(std::mem::take(input));
                    return Stop::EndOfInput;
                }
                Format::Events(events) => match events.next(input) {
                    None => return Stop::EndOfInput,
                    Some(Piece::Data(data)) => self.scan(data),
                    Some(Piece::LastLineFeed) => return Stop::LastLineFeed,
                    Some(Piece::End) => {
                        self.end_event();
                        return Stop::EndOfEvent;
                    }
                },
            }
        }
    }

    pub(super) fn is_json(&self) -> bool {
        matches!(self.format, Format::Json)
    }

    pub(super) fn is_events(&self) -> bool {
        matches!(self.format, Format::Events(_))
    }

    /// Whether some document could not be read. Data that is no document, such as `[DONE]`, does not count.
    pub(super) fn has_malformed(&self) -> bool {
        self.has_malformed
    }

    /// Whether the bytes so far end inside a document.
    pub(super) fn is_in_document(&self) -> bool {
        self.scanner.as_ref().is_some_and(Scanner::is_in_document)
    }

    fn scan(&mut self, data: Bytes) {
        if let Some(scanner) = &mut self.scanner
            && scanner.feed(data, &mut self.visitor).is_err()
        {
            self.give_up_document();
        }
    }

    fn end_event(&mut self) {
        if !self.scanner.as_ref().is_some_and(Scanner::is_between_values) {
            self.give_up_document();
            self.scanner = Some(Scanner::new());
        }
    }

    fn give_up_document(&mut self) {
        if self.is_in_document() || self.is_json() {
            self.has_malformed = true;
            self.visitor.end_document(false);
        }
        self.scanner = None;
    }
}
