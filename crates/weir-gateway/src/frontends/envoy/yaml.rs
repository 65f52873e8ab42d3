//! A YAML file as values that know their lines. Its size is bounded, also once aliases are expanded.

use std::{collections::HashMap, fs::File, io::Read, path::Path, rc::Rc};

use saphyr_parser::{Event, Parser, ScalarStyle};

const MAX_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 500_000;

pub(super) struct Node {
    pub(super) line: usize,
    pub(super) value: Value,
    /// How many values it stands for and how deep they go, with aliases expanded.
    size: (usize, usize),
}

pub(super) enum Value {
    Null,
    /// With whether it has no quotes, and so may be a number or a boolean.
    Text(String, bool),
    List(Vec<Rc<Node>>),
    /// Keys and values, in turn.
    Map(Vec<Rc<Node>>),
}

/// A list or a map that has not ended yet.
struct Open {
    line: usize,
    anchor: usize,
    items: Vec<Rc<Node>>,
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let name = path.display();
    let mut text = String::new();
    let read = |file: File| {
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .build(file)
            .take(MAX_BYTES + 1)
            .read_to_string(&mut text)
    };
    match File::open(path).and_then(read) {
        Ok(length) if length as u64 > MAX_BYTES => {
            Err(format!("{name}: the file is over 4 MiB; split it, or is it the right one?"))
        }
        Ok(_) => Ok(text),
        Err(error) => Err(format!("{name}: cannot read the file: {error}")),
    }
}

/// Reads one file, and any that it holds as text. They share the bound on their values.
#[derive(Default)]
pub(super) struct Reader {
    values: usize,
}

impl Reader {
    /// The documents in a `text` that starts at this line of the file. An error has the line.
    pub(super) fn parse(&mut self, text: &str, first_line: usize) -> Result<Vec<Rc<Node>>, (usize, String)> {
        let in_file = |line: usize| first_line + line.saturating_sub(1);
        let too_deep = |line| (line, format!("the file is nested over {MAX_DEPTH} deep; flatten it"));
        let (mut open, mut anchors, mut documents) =
            (Vec::<Open>::new(), HashMap::<usize, Rc<Node>>::new(), Vec::new());
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| match error.info() {
                problem if problem.contains("recursion limit") => too_deep(in_file(error.marker().line())),
                problem => {
                    (in_file(error.marker().line()), format!("invalid YAML: {problem}{}", likely_cause(text)))
                }
            })?;
            let line = in_file(span.start.line());
            let (node, anchor) = match event {
                Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _)
                    if open.len() < MAX_DEPTH =>
                {
                    open.push(Open { line, anchor, items: Vec::new() });
                    continue;
                }
                Event::SequenceStart(..) | Event::MappingStart(..) => return Err(too_deep(line)),
                Event::SequenceEnd | Event::MappingEnd => {
                    let Some(Open { line, anchor, items }) = open.pop() else { continue };
                    let size = items
                        .iter()
                        .fold((1, 1), |size, item| (size.0 + item.size.0, size.1.max(item.size.1 + 1)));
                    let value =
                        if event == Event::MappingEnd { Value::Map(items) } else { Value::List(items) };
                    self.values += 1;
                    (Rc::new(Node { line, value, size }), anchor)
                }
                Event::Scalar(text, style, anchor, _) => {
                    // A long text counts as several values, so that aliases cannot multiply it either.
                    let is_plain = style == ScalarStyle::Plain;
                    let size = (1 + text.len() / 64, 0);
                    let is_null = is_plain && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                    self.values += size.0;
                    (
                        Rc::new(Node {
                            line,
                            value: if is_null {
                                Value::Null
                            } else {
                                Value::Text(text.into_owned(), is_plain)
                            },
                            size,
                        }),
                        anchor,
                    )
                }
                Event::Alias(anchor) => {
                    let node = anchors.get(&anchor).ok_or((
                        line,
                        "an alias stands inside its own anchor; write the value out".to_owned(),
                    ))?;
                    self.values += node.size.0;
                    (node.clone(), 0)
                }
                _ => continue,
            };
            if self.values > MAX_VALUES {
                return Err((
                    line,
                    format!(
                        "the file has over {MAX_VALUES} values, counting what its aliases stand for; split it"
                    ),
                ));
            }
            if open.len() + node.size.1 > MAX_DEPTH {
                return Err(too_deep(line));
            }
            if anchor != 0 {
                anchors.insert(anchor, node.clone());
            }
            match open.last_mut() {
                Some(parent) => parent.items.push(node),
                None if matches!(node.value, Value::Null) => {}
                None => documents.push(node),
            }
        }
        Ok(documents)
    }
}

/// What comes along when a file is pasted from a web page.
fn likely_cause(text: &str) -> &'static str {
    if text.lines().any(|line| line.starts_with("```")) {
        "; the file has a Markdown fence, so remove those lines"
    } else if text.contains('\u{a0}') {
        "; the file has a non-breaking space, so replace that with a plain one"
    } else {
        ""
    }
}
