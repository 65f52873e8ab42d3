//! axum's path syntax.

use http::Method;

use super::normal;
use crate::{extract::MatchedPattern, model::ConfigError};

/// Bounds the depth of the trie, and so of the recursion through it.
const MAX_SEGMENTS: usize = 64;
/// Stand for `{name}` and `{*name}` while a pattern is put in normal form. They are noncharacters.
const ONE: char = '\u{FDD0}';
const REST: char = '\u{FDD1}';

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub(crate) text: String,
    /// The names of its parameters, in order.
    names: Vec<String>,
    pub(super) as_sent: Vec<Segment>,
    pub(super) normal: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Segment {
    Literal(String),
    /// Any text between a prefix and a suffix.
    One(String, String),
    /// After a prefix, at least one character, and all that follows.
    Rest(String),
}

impl Pattern {
    /// Orders patterns that match one path, with the most specific last. From the left, plain text beats a parameter, and that
    /// beats a catch-all.
    pub(crate) fn specificity(&self) -> Vec<(u8, usize)> {
        let rank = |segment: &Segment| match segment {
            Segment::Literal(_) => (2, 0),
            Segment::One(prefix, suffix) => (1, prefix.len() + suffix.len()),
            Segment::Rest(prefix) => (0, prefix.len()),
        };
        self.normal.iter().map(rank).collect()
    }

    pub(crate) fn has_same_paths(&self, other: &Self) -> bool {
        self.as_sent == other.as_sent
    }

    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        let read = || {
            let (marked, names) = mark(text)?;
            let as_sent = segments(&normal::as_sent(&marked))?;
            let normal = segments(&normal::form(&marked))?;
            Ok(Self { text: text.to_owned(), names, as_sent, normal })
        };
        read().map_err(|problem: &str| ConfigError::invalid("path pattern", text, problem))
    }

    pub(crate) fn has_parameter(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    /// `/api`, if this is `/api/{*rest}`. Many servers give that to the same handler.
    pub(super) fn stem(&self) -> Option<Vec<Segment>> {
        match &self.normal[..] {
            [Segment::Rest(prefix)] if prefix.is_empty() => Some(vec![Segment::Literal(String::new())]),
            [stem @ .., Segment::Rest(prefix)] if prefix.is_empty() => Some(stem.to_vec()),
            _ => None,
        }
    }

    /// Paths that only patterns at least as wide as this one match, as no pattern has the marks as its own text.
    pub(super) fn samples(&self) -> Vec<String> {
        let segment = |segment: &Segment| match segment {
            Segment::Literal(text) => format!("/{text}"),
            Segment::One(prefix, suffix) => format!("/{prefix}{ONE}{suffix}"),
            Segment::Rest(prefix) => format!("/{prefix}{ONE}"),
        };
        let shortest: String = self.as_sent.iter().map(segment).collect();
        let longest = matches!(self.as_sent.last(), Some(Segment::Rest(_)))
            .then(|| shortest.clone() + &format!("/{ONE}").repeat(MAX_SEGMENTS));
        [shortest].into_iter().chain(longest).collect()
    }
}

impl MatchedPattern for Pattern {
    fn text(&self) -> &str {
        &self.text
    }

    fn parameter(&self, name: &str, path: &str) -> Vec<String> {
        let Some(index) = self.names.iter().position(|known| known == name) else { return Vec::new() };
        let value = |segments: &[Segment], path: &str| {
            capture(segments, path)
                .filter(|values| values.len() == self.names.len())
                .map(|values| values[index].to_owned())
        };
        let readings = normal::readings(path);
        let as_sent = value(&self.as_sent, &normal::as_sent(path)).map(|value| normal::decode(&value));
        let mut values = readings.iter().filter_map(|reading| value(&self.normal, reading)).chain(as_sent);
        let Some(first) = values.next() else {
            // The path is only near the pattern: it has a format's suffix, or stops before the rest.
            let near = readings.iter().flat_map(|reading| {
                [
                    normal::without_format(reading, &Method::POST).map(str::to_owned),
                    Some(format!("{}/", reading.trim_end_matches('/'))),
                ]
            });
            return Vec::from_iter(near.flatten().find_map(|path| value(&self.normal, &path)));
        };
        // A value that only adds to the first, as `a;b` and `a/b` do to `a`, cannot escape the first one's budget.
        let is_another = |other: &String| {
            *other != first && {
                let other = normal::form(other) + "/";
                let first = normal::form(&first) + "/";
                other != "//" && !other.starts_with(&first)
            }
        };
        let others = Vec::from_iter(values.filter(is_another));
        [first].into_iter().chain(others).map(|value| value.replace('/', "%2f")).collect()
    }
}

/// The values of the parameters, if `path` matches.
fn capture<'a>(segments: &[Segment], mut path: &'a str) -> Option<Vec<&'a str>> {
    let mut values = Vec::new();
    for segment in segments {
        let rest = path.strip_prefix('/')?;
        let text;
        (text, path) = rest
            .split_at(rest.find('/').filter(|_| !matches!(segment, Segment::Rest(_))).unwrap_or(rest.len()));
        match segment {
            Segment::Literal(literal) if literal == text => {}
            Segment::Literal(_) => return None,
            Segment::One(prefix, suffix) => values.push(text.strip_prefix(prefix)?.strip_suffix(suffix)?),
            Segment::Rest(prefix) => values.push(text.strip_prefix(prefix)?),
        }
    }
    path.is_empty().then_some(values)
}

/// Replaces the parameters with marks, and doubled braces with single ones. Also gives the parameters' names.
fn mark(text: &str) -> Result<(String, Vec<String>), &'static str> {
    if !text.starts_with('/') {
        return Err(r#"it must start with a slash, as "/users/{id}" does"#);
    }
    if text.contains(['?', '#'])
        || text.contains(char::is_whitespace)
        || normal::decode(text).contains([ONE, REST])
    {
        return Err("it must be a path alone, with no query or space; write a space as %20");
    }
    let mut marked = String::new();
    let mut names = Vec::new();
    let mut rest = text;
    while let Some(at) = rest.find(['{', '}']) {
        let (before, from) = rest.split_at(at);
        marked.push_str(before);
        if from.starts_with("{{") || from.starts_with("}}") {
            marked.push_str(&from[..1]);
            rest = &from[2..];
            continue;
        }
        let parameter = from.strip_prefix('{').and_then(|from| from.split_once('}'));
        let named = |name: &str| !name.is_empty() && !name.contains(['/', '{', '*']);
        let Some((name, after)) = parameter.filter(|(name, _)| named(name.strip_prefix('*').unwrap_or(name)))
        else {
            return Err("write a parameter as {name} or {*name}, and a literal brace twice");
        };
        names.push(name.trim_start_matches('*').to_owned());
        marked.push(if name.starts_with('*') { REST } else { ONE });
        rest = after;
    }
    marked.push_str(rest);
    if marked.contains("/:") {
        return Err("write a parameter as {id}, not :id");
    }
    if marked.contains('*') {
        return Err(r#"`*` is no wildcard; write "/api/{*rest}" for all below /api/, or %2A for a star"#);
    }
    if marked.contains(",/") || marked.contains(";/") {
        return Err(r#"it is one path; write several as a list, such as ["/login", "/signup"]"#);
    }
    let is_foreign = ["|", ".+", "[", "^", "\\", "<", "/..."].iter().any(|sign| marked.contains(sign))
        || marked.ends_with('$')
        || names.iter().any(|name| name.contains([':', ',', '|']) || name.ends_with("..."));
    if is_foreign {
        return Err(
            "it is not read as a regular expression or another tool's pattern; list each path, or write \
             \"/users/{id}\" for one segment and \"/api/{*rest}\" for all below /api/, and percent-encode such a \
             character if a path has it",
        );
    }
    Ok((marked, names))
}

fn segments(marked: &str) -> Result<Vec<Segment>, &'static str> {
    if marked.find(REST).is_some_and(|at| at + REST.len_utf8() < marked.len()) {
        return Err("{*name} must come last");
    }
    let segment = |text: &str| match text.split_once([ONE, REST]) {
        None => Ok(Segment::Literal(text.to_owned())),
        Some((_, suffix)) if suffix.contains([ONE, REST]) => Err("a segment can have only one parameter"),
        Some((prefix, _)) if text.ends_with(REST) => Ok(Segment::Rest(prefix.to_owned())),
        Some((prefix, suffix)) => Ok(Segment::One(prefix.to_owned(), suffix.to_owned())),
    };
    let segments = marked.split('/').skip(1).map(segment).collect::<Result<Vec<_>, _>>()?;
    if segments.len() > MAX_SEGMENTS {
        Err("it has over 64 segments; end it with {*rest}")
    } else {
        Ok(segments)
    }
}
