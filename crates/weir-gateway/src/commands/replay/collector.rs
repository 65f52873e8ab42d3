//! Takes off what a log's collector has put around each line: Docker, Compose, Kubernetes, syslog or journald.

use std::{borrow::Cow, net::IpAddr};

use serde::Deserialize;

const MAX_REPEATS: u64 = 1_000_000;

/// Follows one log, as a container runtime cuts a long line into pieces.
#[derive(Default)]
pub(super) struct Collector {
    /// Those of the standard output, and of the other stream.
    pieces: [String; 2],
}

/// A line of Docker's own files, or of `journalctl -o json`.
#[derive(Deserialize)]
struct Envelope {
    log: Option<String>,
    stream: Option<String>,
    #[serde(rename = "MESSAGE")]
    message: Option<Message>,
    #[serde(rename = "CONTAINER_PARTIAL_MESSAGE")]
    partial: Option<String>,
}

/// journald writes a line as its bytes if it has a control character.
#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Text(String),
    Bytes(Vec<u8>),
}

impl Message {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        }
    }
}

impl Collector {
    /// The line as its server wrote it, and how many times it did. `None` if the rest of it is still to come.
    pub(super) fn unwrap<'a>(&mut self, line: &'a str) -> Option<(Cow<'a, str>, u64)> {
        let mut text = bare(line.into());
        if let Some((piece, is_stderr, is_last)) = from_runtime(&text) {
            let pieces = &mut self.pieces[usize::from(is_stderr)];
            pieces.push_str(&piece);
            text = bare(is_last.then(|| std::mem::take(pieces))?.into());
        }
        Some(repeated(&text).map(|(times, text)| (text.to_owned().into(), times)).unwrap_or((text, 1)))
    }

    /// How many bytes of an unfinished line it holds.
    pub(super) fn held(&self) -> usize {
        self.pieces.iter().map(String::len).sum()
    }
}

/// Whether the line is the collector's own, and stands for none of the log's.
pub(super) fn is_remark(line: &str) -> bool {
    // `journalctl -o export` and `-o verbose` have a line for each field, and the latter one for each entry's cursor.
    let is_field =
        |(name, _): (&str, &str)| name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    line.starts_with("-- ") && line.ends_with(" --")
        || line.starts_with("Attaching to ")
        || line.split_once('=').is_some_and(is_field)
        || line.contains(" [s=")
}

/// The service that Compose names before a line, without its replica's number.
pub(super) fn service(line: &str) -> Option<String> {
    let (name, rest) = line.split_once(' ')?;
    let is_named = rest.trim_start().starts_with('|') && !name.starts_with('{');
    is_named.then(|| without_colours(name).trim_end_matches(|c: char| !c.is_alphabetic()).to_owned())
}

/// The piece of a line in a container runtime's record, whether it is of the standard error, and whether it is the last.
fn from_runtime(text: &str) -> Option<(Cow<'_, str>, bool, bool)> {
    if !text.starts_with('{') {
        let (tag, piece) =
            text.strip_prefix("stdout ").or_else(|| text.strip_prefix("stderr "))?.split_once(' ')?;
        return Some((piece.into(), text.starts_with("stderr"), tag != "P"));
    }
    let envelope =
        (text.contains("\"log\"") || text.contains("\"MESSAGE\"")).then(|| serde_json::from_str(text));
    match envelope?.ok()? {
        Envelope { log: Some(log), stream, .. } => {
            let is_last = log.ends_with('\n') || stream.is_none();
            Some((log.into(), stream.is_some_and(|stream| stream == "stderr"), is_last))
        }
        Envelope { message, partial, .. } => Some((message?.into_text().into(), false, partial.is_none())),
    }
}

/// `text` without colours, prefixes and its line end.
fn bare(text: Cow<'_, str>) -> Cow<'_, str> {
    match text {
        Cow::Borrowed(text) if !text.contains('\u{1b}') => without_prefixes(text).into(),
        text => without_prefixes(&without_colours(&text)).to_owned().into(),
    }
}

pub(crate) fn without_colours(text: &str) -> String {
    let mut parts = text.split("\u{1b}[");
    let first = parts.next().unwrap_or_default();
    let after_code = |part| str::trim_start_matches(part, |c: char| c.is_ascii_digit() || c == ';');
    [first].into_iter().chain(parts.map(|part| after_code(part).strip_prefix('m').unwrap_or(part))).collect()
}

fn without_prefixes(text: &str) -> &str {
    // Collectors can stand behind one another, but not without end.
    let text = text.trim_start().trim_end_matches(['\r', '\n']);
    let text = text.strip_suffix("#015").unwrap_or(text);
    let text = text.strip_prefix("MESSAGE=").unwrap_or(text);
    std::iter::successors(Some(text), |text| without_prefix(text)).take(5).last().unwrap_or(text)
}

fn without_prefix(text: &str) -> Option<&str> {
    let (first, rest) = text.split_once(' ')?;
    if first.starts_with(['{', '"']) || rest.starts_with("- ") || matches!(first, "stdout" | "stderr") {
        // Most lines are bare.
        None
    } else if let Some(rest) = rest.trim_start().strip_prefix("| ") {
        Some(rest)
    } else if first.starts_with("[pod/") || rest.starts_with("stdout ") || rest.starts_with("stderr ") {
        Some(rest)
    } else if let Some(rest) = rest.strip_prefix("nginx: ") {
        // journald keeps the host and the tag of nginx's own syslog line.
        Some(rest)
    } else {
        after_syslog(text).or((has_clock(first) && !first.starts_with('[')).then_some(rest))
    }
}

/// What follows a time in any of the forms of syslog and journalctl, a host, and a program's name with a colon.
fn after_syslog(text: &str) -> Option<&str> {
    let text = match text.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        Some((_, rest)) if rest.starts_with("1 ") => return after_rfc_5424(rest),
        Some((_, rest)) => rest,
        None => text,
    };
    let mut rest = text;
    let mut has_time = false;
    for place in 0..7 {
        let word;
        (word, rest) = rest.trim_start().split_once(' ')?;
        if word.contains(['"', '{', '|']) || word == "-" || !has_time && place > 2 {
            return None;
        } else if !has_time {
            has_time =
                has_clock(word) || word.trim_matches(['[', ']']).parse::<f64>().is_ok() && word.contains('.');
        } else if word.ends_with(':') && word.parse::<IpAddr>().is_err() {
            return Some(rest);
        }
    }
    None
}

/// After the version come the time, host, program, process and message id, and then structured data or a hyphen.
fn after_rfc_5424(text: &str) -> Option<&str> {
    let data = text.splitn(7, ' ').nth(6)?;
    let message = data.strip_prefix("- ").or_else(|| Some(data.split_once("] ")?.1))?;
    Some(message.trim_start_matches([' ', '\u{feff}']))
}

/// Whether a word has a time of day in it, as `13:55:01`.
fn has_clock(word: &str) -> bool {
    let is_clock = |bytes: &[u8]| {
        bytes
            .iter()
            .zip(b"00:00:00")
            .all(|(byte, form)| if *form == b':' { byte == form } else { byte.is_ascii_digit() })
    };
    word.as_bytes().windows(8).any(is_clock) && word.trim_end_matches(',').parse::<IpAddr>().is_err()
}

fn repeated(text: &str) -> Option<(u64, &str)> {
    let (times, rest) = text.strip_prefix("message repeated ")?.split_once(" times: [")?;
    Some((times.parse().ok().filter(|times| *times <= MAX_REPEATS)?, rest.trim().strip_suffix(']')?))
}
