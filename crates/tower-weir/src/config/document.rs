//! TOML values that know where they stand, so that every error can name its line.

use std::{
    borrow::Cow,
    cell::OnceCell,
    env::VarError,
    fmt::Display,
    fs::File,
    io::{self, Read},
    path::Path,
    str::FromStr,
};

use http::HeaderName;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::size;
use crate::{
    extract::Networks,
    model::{ConfigError, words},
};

const MAX_BYTES: usize = 16 << 20;
/// These stand at the top of the file, above every section.
pub(super) const GATEWAY_KEYS: [&str; 5] =
    ["listen", "upstream", "upstream_timeout", "admin", "forward_auth"];

/// Reads at most one byte more than a file may have, so that an endless file ends too.
pub(super) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn header_name(text: &str) -> Result<HeaderName, ConfigError> {
    text.trim()
        .parse()
        .map_err(|_| ConfigError::invalid("header name", text, r#"write one such as "x-api-key""#))
}

pub(super) struct Document<'a> {
    name: &'a str,
    text: Cow<'a, str>,
    /// Found once, as a large file can have thousands of warnings.
    line_ends: OnceCell<Vec<usize>>,
}

impl<'a> Document<'a> {
    pub(super) fn new(bytes: &'a [u8], name: &'a str) -> Result<Self, ConfigError> {
        if bytes.len() > MAX_BYTES {
            return Err(ConfigError::new(format!("{name}: the file is over 16 MiB; is it the right one?")));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let document = Self { name, text, line_ends: OnceCell::new() };
        if is_malformed {
            let location = document.location(document.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
            return Err(ConfigError::new(format!(
                "{location}: the text is not UTF-8; save the file as UTF-8"
            )));
        }
        size::check(&document.text)
            .map_err(|(at, problem)| ConfigError::new(format!("{}: {problem}", document.location(at))))?;
        Ok(document)
    }

    /// An error is put in our own words, as the parser's quotes the line, which may hold a password.
    pub(super) fn parse(&self) -> Result<Spanned<DeValue<'_>>, ConfigError> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line(at) - 1).unwrap_or_default();
            let hint = if ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence)) {
                "; the line is a Markdown fence, so remove it and the one that goes with it"
            } else if line.contains(['“', '”', '‘', '’']) {
                "; use straight quotes"
            } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
                "; the line has a non-breaking or other unusual space, so retype its spaces"
            } else {
                ""
            };
            ConfigError::new(format!("{}: invalid TOML: {}{hint}", self.location(at), error.message()))
        })?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    pub(super) fn top(
        &'a self,
        tree: &'a Spanned<DeValue<'a>>,
        keys: &[&str],
    ) -> Result<Table<'a>, ConfigError> {
        Field { document: self, key: "", value: tree }.table(keys)
    }

    fn line(&self, offset: usize) -> usize {
        let line_ends =
            self.line_ends.get_or_init(|| self.text.match_indices('\n').map(|(at, _)| at).collect());
        1 + line_ends.partition_point(|&end| end < offset)
    }

    fn location(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.line(offset))
    }
}

pub(super) fn unknown_key(location: &str, key: &str, known: &[&str]) -> ConfigError {
    ConfigError::new(if GATEWAY_KEYS.contains(&key) || key == "upstream_headers" {
        format!("{location}: `{key}` belongs at the top of the file; move it above the first [section]")
    } else {
        format!("{location}: {}", words::unknown("key", key, known.iter().copied()))
    })
}

/// A table whose keys are all known.
pub(super) struct Table<'a> {
    pub(super) field: Field<'a>,
    entries: &'a DeTable<'a>,
}

impl<'a> Table<'a> {
    /// The file and line of a key, or of the table if that lacks it.
    pub(super) fn location_of(&self, key: &'a str) -> String {
        self.get(key).unwrap_or(self.field).location()
    }

    pub(super) fn get(&self, key: &'a str) -> Option<Field<'a>> {
        self.entries.get(key).map(|value| Field { key, value, ..self.field })
    }

    /// Reads a key's value, if it is there.
    pub(super) fn read<T>(
        &self,
        key: &'a str,
        read: impl FnOnce(Field<'a>) -> Result<T, ConfigError>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(key).map(read).transpose()
    }

    /// A required name, without the spaces around it. `example` is in quotes.
    pub(super) fn name(&self, key: &'a str, example: &str) -> Result<String, ConfigError> {
        self.require(key, example)?.with(|name| match name.trim() {
            "" => Err(ConfigError::new(format!("the name is empty; write one such as {example}"))),
            name => Ok(name.to_owned()),
        })
    }

    pub(super) fn require(&self, key: &'a str, example: &str) -> Result<Field<'a>, ConfigError> {
        self.get(key).ok_or_else(|| self.field.error(format!("`{key}` is missing; add {key} = {example}")))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    document: &'a Document<'a>,
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Field<'a> {
    pub(super) fn location(self) -> String {
        self.document.location(self.value.span().start)
    }

    pub(super) fn error(self, problem: impl Display) -> ConfigError {
        ConfigError::new(format!("{}: {}: {problem}", self.location(), self.key))
    }

    /// Adds this value's file, line and key to the error in `result`.
    pub(super) fn check<T>(self, result: Result<T, ConfigError>) -> Result<T, ConfigError> {
        result.map_err(|error| self.error(error))
    }

    pub(super) fn raw_text(self) -> Result<&'a str, ConfigError> {
        self.value.get_ref().as_str().ok_or_else(|| self.expected("text in quotes"))
    }

    /// Text as it is written, or a boolean as its word.
    pub(super) fn raw_text_or_flag(self) -> Result<&'a str, ConfigError> {
        match self.value.get_ref() {
            DeValue::Boolean(flag) => Ok(if *flag { "true" } else { "false" }),
            _ => self.raw_text(),
        }
    }

    pub(super) fn text(self) -> Result<String, ConfigError> {
        self.check(expand(self.raw_text()?))
    }

    pub(super) fn with<T>(
        self,
        parse: impl FnOnce(&str) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        self.check(parse_expanded(self.raw_text()?, parse))
    }

    pub(super) fn parsed<T: FromStr<Err = ConfigError>>(self) -> Result<T, ConfigError> {
        self.with(str::parse)
    }

    /// A whole number. It may be in quotes, so that it can come from a variable.
    pub(super) fn number<T: TryFrom<u64>>(self) -> Result<T, ConfigError> {
        let number = match self.value.get_ref() {
            DeValue::Integer(integer) => u64::from_str_radix(integer.as_str(), integer.radix()),
            DeValue::String(_) => self.text()?.trim().replace('_', "").parse(),
            _ => return Err(self.expected("a whole number")),
        };
        let number = number.map_err(|_| self.error("write a whole number from 0 up, such as 10"))?;
        T::try_from(number).map_err(|_| self.error(format!("{number} is too large here")))
    }

    pub(super) fn flag(self) -> Result<bool, ConfigError> {
        match self.value.get_ref() {
            DeValue::Boolean(flag) => Ok(*flag),
            DeValue::String(_) => {
                self.with(|text| words::choose("value", text, &[("true", true), ("false", false)]))
            }
            _ => Err(self.expected("true or false")),
        }
    }

    /// The items of a list. A lone value is a list of one.
    pub(super) fn items(self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            _ => vec![self],
        }
    }

    pub(super) fn list<T>(
        self,
        read: impl FnMut(Self) -> Result<T, ConfigError>,
    ) -> Result<Vec<T>, ConfigError> {
        self.items().into_iter().map(read).collect()
    }

    /// A list of networks. One text may hold several, as a variable cannot be a list.
    pub(super) fn networks(self) -> Result<Networks, ConfigError> {
        let separators = |c: char| c == ',' || c.is_whitespace();
        let read = |text: &str| Networks::parse(text.split(separators).filter(|network| !network.is_empty()));
        Ok(self.list(|item| item.with(read))?.iter().flat_map(Networks::iter).collect())
    }

    /// A list of URLs. One text may hold several, with commas between them.
    pub(super) fn urls(self) -> Result<Vec<String>, ConfigError> {
        let mut urls: Vec<String> = Vec::new();
        for text in self.list(Self::text)? {
            for (index, part) in text.split(',').enumerate() {
                match urls.last_mut() {
                    // This comma is inside a password.
                    Some(url) if index > 0 && !part.contains("://") => url.extend([",", part]),
                    _ => urls.push(part.to_owned()),
                }
            }
        }
        Ok(urls)
    }

    /// The entries of a table with keys of the user's choosing, which no error shows.
    pub(super) fn entries(self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let entries = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        Ok(entries.iter().map(|(key, value)| (key.get_ref().as_ref(), Self { value, ..self })).collect())
    }

    /// The values of a table whose keys another crate knows, in the order of the file.
    pub(super) fn fields(self) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let entries = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        let mut fields =
            Vec::from_iter(entries.iter().map(|(key, value)| Self { key: key.get_ref(), value, ..self }));
        fields.sort_by_key(|field| field.value.span().start);
        Ok(fields.into_iter().map(|field| (field.key, field)).collect())
    }

    /// The value of `key`, if this is a table that has it.
    pub(super) fn entry(self, key: &'a str) -> Option<Self> {
        Some(Self { key, value: self.value.get_ref().as_table()?.get(key)?, ..self })
    }

    pub(super) fn table(self, keys: &[&str]) -> Result<Table<'a>, ConfigError> {
        let entries = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        let unknown = entries.keys().filter(|key| !keys.contains(&key.get_ref().as_ref()));
        if let Some(key) = unknown.min_by_key(|key| key.span().start) {
            let location = self.document.location(key.span().start);
            let key = key.get_ref().as_ref();
            return Err(unknown_key(&location, key, keys));
        }
        Ok(Table { field: self, entries })
    }

    fn expected(self, what: &str) -> ConfigError {
        self.error(format!("expected {what}, found {}", self.value.get_ref().type_str()))
    }
}

/// Runs `parse` on the expanded text. A variable may be a secret, so an error shows the text as it was
/// written, and not the value.
pub(super) fn parse_expanded<T>(
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let value = expand(text)?;
    parse(&value).map_err(|error| if value == text { error } else { error.showing(text) })
}

/// Replaces each `${VAR}` with its value, once, and `$${` with `${`. `${VAR:-text}` gives the text if the
/// variable is unset or empty. Any of it may be a secret, so errors name only the variable.
pub(super) fn expand(text: &str) -> Result<String, ConfigError> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or_else(malformed)?;
        let value = variable(inside)?;
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}

/// The value of what stands between `${` and `}`.
fn variable(inside: &str) -> Result<String, ConfigError> {
    let (name, default) = match inside.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (inside, None),
    };
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_name || inside.contains("${") {
        return Err(malformed());
    }
    let problem = match (std::env::var(name), default) {
        (Ok(value), Some(default)) if value.is_empty() => return Ok(default.to_owned()),
        (Ok(value), _) => return Ok(value),
        (Err(VarError::NotPresent), Some(default)) => return Ok(default.to_owned()),
        (Err(VarError::NotPresent), None) => "is not set",
        (Err(VarError::NotUnicode(_)), _) => "is not UTF-8",
    };
    Err(ConfigError::new(format!("the variable {name} {problem}; export it, or write the value here")))
}

fn malformed() -> ConfigError {
    ConfigError::new(
        "malformed variable; write ${NAME} or ${NAME:-default}, with letters, digits and _, or $${ for a literal ${",
    )
}
