//! Finds the data of server-sent events, as the HTML standard defines them.
//!
//! The crates that parse events keep each whole event in memory, and an event can hold a large image. This keeps no bytes.

use bytes::{Buf, Bytes};

const DATA: &[u8] = b"data:";

pub(super) enum Piece {
    /// Some of the event's data.
    Data(Bytes),
    /// The empty line that ends an event.
    End,
    /// That line ended in CR, and this is the LF that belongs to it.
    LastLineFeed,
}

#[derive(Default)]
pub(super) struct Events {
    line: Line,
    /// Whether the last byte was a CR that ended a line, and whether that line was empty.
    after_cr: Option<LineWas>,
}

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Empty,
    /// The line so far is this many bytes of `data:`.
    Name(usize),
    Data,
    Other,
}

#[derive(Clone, Copy)]
enum LineWas {
    Empty,
    Filled,
}

impl Events {
    /// Takes bytes from the `input` until it has found a piece.
    pub(super) fn next(&mut self, input: &mut Bytes) -> Option<Piece> {
        loop {
            let byte = *input.first()?;
            let after_cr = self.after_cr.take();
            let piece = match (byte, after_cr) {
                (b'\n', Some(line)) => {
                    input.advance(1);
                    matches!(line, LineWas::Empty).then_some(Piece::LastLineFeed)
                }
                (b'\r' | b'\n', _) => {
                    input.advance(1);
                    self.end_line(byte)
                }
                _ => self.read_line(byte, input),
            };
            if piece.is_some() {
                return piece;
            }
        }
    }

    fn end_line(&mut self, byte: u8) -> Option<Piece> {
        let (was, piece) = match std::mem::take(&mut self.line) {
            Line::Empty => (LineWas::Empty, Some(Piece::End)),
            Line::Data => (LineWas::Filled, Some(Piece::Data(Bytes::from_static(b"\n")))),
            Line::Name(_) | Line::Other => (LineWas::Filled, None),
        };
        self.after_cr = (byte == b'\r').then_some(was);
        piece
    }

    fn read_line(&mut self, byte: u8, input: &mut Bytes) -> Option<Piece> {
        let matched = match self.line {
            Line::Empty => 0,
            Line::Name(matched) => matched,
            Line::Data | Line::Other => {
                let length =
                    input.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(input.len());
                let text = input.split_to(length);
                return matches!(self.line, Line::Data).then_some(Piece::Data(text));
            }
        };
        input.advance(1);
        self.line = match DATA.get(matched) == Some(&byte) {
            true if matched + 1 == DATA.len() => Line::Data,
            true => Line::Name(matched + 1),
            false => Line::Other,
        };
        None
    }
}
