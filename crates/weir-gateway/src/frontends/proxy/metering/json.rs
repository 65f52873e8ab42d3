//! Reads JSON as it arrives, in bounded memory, and reports each value with its path.

use actson::{JsonEvent, JsonParser, feeder::JsonFeeder, options::JsonParserOptionsBuilder};
use bytes::{Buf, Bytes};
use tower_weir::internal::CostSource;

const MAX_NESTING: usize = 1024;
const MAX_NUMBER_LENGTH: usize = 512;
/// No JSON has this byte, so the parser fails at it.
const INVALID: u8 = 0;

/// Is told what a document holds. A document is an object that is inside no other object.
pub(super) trait Visitor {
    /// `path` is the names from the document's root to the value, with dots between them. Lists leave no trace in it.
    fn value(&mut self, path: &str, value: Value<'_>);

    /// The document has ended. If it is not whole, it was malformed or cut off.
    fn end_document(&mut self, is_whole: bool);
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Number(&'a str),
    Text(Text<'a>),
    /// An object starts. Its fields follow.
    Object,
    /// A list starts. Its items follow.
    List,
}

#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    /// Only the start of a long text is kept.
    pub(super) start: &'a str,
    /// Its whole length in bytes, as UTF-8.
    pub(super) length: u64,
    pub(super) has_spaces: bool,
}

#[derive(Debug)]
pub(super) struct Malformed;

pub(super) struct Scanner {
    parser: JsonParser<Clipper>,
    path: String,
    /// For each open object whose path is followed, the length of that path.
    parents: Vec<usize>,
    open_objects: usize,
    open_lists: usize,
}

impl Scanner {
    pub(super) fn new() -> Self {
        let options =
            JsonParserOptionsBuilder::default().with_streaming(true).with_max_depth(MAX_NESTING).build();
        let parser = JsonParser::new_with_options(Clipper::default(), options);
        Self { parser, path: String::new(), parents: Vec::new(), open_objects: 0, open_lists: 0 }
    }

    /// Reads the next bytes. After an error, the scanner must not be used again.
    pub(super) fn feed(&mut self, input: Bytes, visitor: &mut impl Visitor) -> Result<(), Malformed> {
        self.parser.feeder.input = input;
        let result = self.read_events(visitor);
        // Even an empty slice keeps the connection's whole buffer alive.
        self.parser.feeder.input = Bytes::new();
        result
    }

    pub(super) fn is_in_document(&self) -> bool {
        self.open_objects > 0
    }

    /// Whether the input so far is a number of whole objects and lists.
    pub(super) fn is_between_values(&self) -> bool {
        self.open_objects + self.open_lists == 0 && !self.parser.feeder.is_in_scalar()
    }

    fn read_events(&mut self, visitor: &mut impl Visitor) -> Result<(), Malformed> {
        loop {
            match self.parser.next_event().map_err(|_| Malformed)? {
                None | Some(JsonEvent::NeedMoreInput) => return Ok(()),
                Some(JsonEvent::StartObject) => {
                    self.report(Value::Object, visitor);
                    self.open_objects += 1;
                    if self.is_followed() {
                        self.parents.push(self.path.len());
                    }
                }
                Some(JsonEvent::EndObject) => self.close_object(visitor),
                Some(JsonEvent::StartArray) => {
                    self.report(Value::List, visitor);
                    self.open_lists += 1;
                }
                Some(JsonEvent::EndArray) => self.open_lists = self.open_lists.saturating_sub(1),
                Some(JsonEvent::FieldName) => self.enter_field(),
                Some(JsonEvent::ValueInt | JsonEvent::ValueFloat) => {
                    self.report(Value::Number(self.current()), visitor)
                }
                Some(JsonEvent::ValueString) => {
                    let Clipper { text_length, text_has_spaces, .. } = self.parser.feeder;
                    let text =
                        Text { start: self.current(), length: text_length, has_spaces: text_has_spaces };
                    self.report(Value::Text(text), visitor);
                }
                Some(JsonEvent::ValueTrue | JsonEvent::ValueFalse | JsonEvent::ValueNull) => {}
            }
        }
    }

    /// A text that was clipped inside a character is no name or word that anybody looks for.
    fn current(&self) -> &str {
        self.parser.current_str().unwrap_or("?")
    }

    fn is_followed(&self) -> bool {
        self.open_objects <= CostSource::MAX_PATH_DEPTH
    }

    fn report(&self, value: Value<'_>, visitor: &mut impl Visitor) {
        if self.is_in_document() {
            // No setting can name the path `*`.
            visitor.value(if self.is_followed() { &self.path } else { "*" }, value);
        }
    }

    fn enter_field(&mut self) {
        let Some(&parent) = self.parents.last().filter(|_| self.is_followed()) else { return };
        self.path.truncate(parent);
        if self.open_objects > 1 {
            self.path.push('.');
        }
        self.path.push_str(self.parser.current_str().unwrap_or("?"));
    }

    fn close_object(&mut self, visitor: &mut impl Visitor) {
        if self.is_followed() {
            self.path.truncate(self.parents.pop().unwrap_or(0));
        }
        self.open_objects = self.open_objects.saturating_sub(1);
        if self.open_objects == 0 {
            visitor.end_document(true);
        }
    }
}

/// Gives the parser its bytes. The parser keeps a whole string in memory, so this passes on only the start of each, and measures
/// the rest. It also decodes escapes, as the parser refuses the half characters that a stream of tokens can have.
#[derive(Default)]
struct Clipper {
    input: Bytes,
    place: Place,
    text_length: u64,
    text_has_spaces: bool,
}

#[derive(Clone, Copy)]
enum Place {
    /// Outside strings, after so many bytes of a number or a word.
    Outside(usize),
    Text,
    Escape,
    Unicode {
        digits: u8,
        code: u32,
    },
}

impl Default for Place {
    fn default() -> Self {
        Self::Outside(0)
    }
}

impl Clipper {
    fn is_in_scalar(&self) -> bool {
        !matches!(self.place, Place::Outside(0))
    }

    fn is_clipping(&self) -> bool {
        self.text_length >= CostSource::MAX_NAME_LENGTH as u64
    }

    /// Skips ahead to the next quote or escape.
    fn skip_text(&mut self) {
        let length =
            self.input.iter().position(|byte| matches!(byte, b'"' | b'\\')).unwrap_or(self.input.len());
        self.text_has_spaces = self.text_has_spaces || self.input[..length].contains(&b' ');
        self.text_length += length as u64;
        self.input.advance(length);
    }

    /// What the parser gets for this byte of the input, if anything.
    fn translate(&mut self, byte: u8) -> Option<u8> {
        match (self.place, byte) {
            (Place::Outside(_), b'"') => {
                self.place = Place::Text;
                self.text_length = 0;
                self.text_has_spaces = false;
                Some(byte)
            }
            (Place::Outside(length), _) => {
                let is_scalar = byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
                self.place = Place::Outside(if is_scalar { length + 1 } else { 0 });
                Some(if length > MAX_NUMBER_LENGTH { INVALID } else { byte })
            }
            (Place::Text, b'"') => {
                self.place = Place::Outside(0);
                Some(byte)
            }
            (Place::Text, b'\\') => {
                self.place = Place::Escape;
                None
            }
            (Place::Text, _) => self.add_to_text(byte, 1),
            (Place::Escape, b'u') => {
                self.place = Place::Unicode { digits: 0, code: 0 };
                None
            }
            (Place::Escape, b'/') => self.add_to_text(byte, 1),
            (Place::Escape, b'"' | b'\\') => self.add_to_text(b'?', 1),
            (Place::Escape, b'b' | b'f' | b'n' | b'r' | b't') => self.add_to_text(b' ', 1),
            (Place::Escape, _) => Some(INVALID),
            (Place::Unicode { digits, code }, _) => match char::from(byte).to_digit(16) {
                Some(digit) => self.add_hex_digit(digits + 1, code * 16 + digit),
                None => Some(INVALID),
            },
        }
    }

    fn add_hex_digit(&mut self, digits: u8, code: u32) -> Option<u8> {
        if digits < 4 {
            self.place = Place::Unicode { digits, code };
            return None;
        }
        let plain =
            u8::try_from(code).ok().filter(|byte| matches!(byte, b' '..=b'~') && !b"\"\\".contains(byte));
        // Each half of a surrogate pair stands for two of its character's four bytes.
        let length = char::from_u32(code).map_or(2, char::len_utf8);
        self.add_to_text(plain.unwrap_or(b'?'), length as u64)
    }

    fn add_to_text(&mut self, byte: u8, length: u64) -> Option<u8> {
        let kept = (!self.is_clipping()).then_some(byte);
        self.place = Place::Text;
        self.text_length += length;
        self.text_has_spaces |= byte == b' ';
        kept
    }
}

impl JsonFeeder for Clipper {
    fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    /// The scanner's owner knows where the input ends, and asks whether a value is still open.
    fn is_done(&self) -> bool {
        false
    }

    fn next_input(&mut self) -> Option<u8> {
        loop {
            if matches!(self.place, Place::Text) && self.is_clipping() {
                self.skip_text();
            }
            let byte = self.input.try_get_u8().ok()?;
            if let Some(byte) = self.translate(byte) {
                return Some(byte);
            }
        }
    }
}

/// A cost or a count, rounded up. It is `None` for a negative number, and for one too large to be meant.
pub(super) fn units(text: &str) -> Option<u64> {
    const MAX_EXACT: f64 = (1_u64 << 53) as f64;
    let number: f64 = text.trim().parse().ok()?;
    (0.0..MAX_EXACT).contains(&number).then(|| number.ceil() as u64)
}
