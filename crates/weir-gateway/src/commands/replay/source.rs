//! One log, read a request at a time.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::{
    combined, json,
    line::{self, Line, Reader},
};

const MAX_LINE: u64 = 1 << 20;
/// A file is refused if it starts with this many lines that are no requests.
const MAX_UNKNOWN: u64 = 10_000;

pub(super) struct Source {
    name: String,
    bytes: BufReader<Box<dyn Read + Send>>,
    buffer: Vec<u8>,
    lines: u64,
    /// The time of its latest request.
    pub(super) latest: Option<u64>,
    pub(super) skipped: u64,
    /// Where the first skipped line is, and its start.
    pub(super) first_skipped: Option<(String, String)>,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let name =
            if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() };
        let raw: Box<dyn Read + Send> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path).map_err(|error| format!("cannot read {name}: {error}"))?)
        };
        Self::new(name, raw)
    }

    pub(super) fn new(name: String, raw: Box<dyn Read + Send>) -> Result<Self, String> {
        let mut raw = BufReader::new(raw);
        let is_gzip =
            raw.fill_buf().map_err(|error| format!("cannot read {name}: {error}"))?.starts_with(&[0x1f]);
        let plain: Box<dyn Read + Send> =
            if is_gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let bytes = BufReader::with_capacity(1 << 16, Box::new(text) as _);
        Ok(Self { name, bytes, buffer: Vec::new(), lines: 0, latest: None, skipped: 0, first_skipped: None })
    }

    pub(super) fn next(&mut self, reader: &mut Reader) -> Result<Option<Line>, String> {
        while self.latest.is_some() || self.skipped < MAX_UNKNOWN {
            self.buffer.clear();
            self.lines += 1;
            match (&mut self.bytes).take(MAX_LINE + 1).read_until(b'\n', &mut self.buffer) {
                Ok(0) => break,
                Ok(length) if length as u64 > MAX_LINE => {
                    return Err(format!(
                        "{}:{}: the line is over 1 MiB; is this an access log?",
                        self.name, self.lines
                    ));
                }
                Ok(_) => {}
                Err(error) => {
                    return Err(format!(
                        "{}:{}: cannot read on: {error}; is the file whole?",
                        self.name, self.lines
                    ));
                }
            }
            let text = String::from_utf8_lossy(&self.buffer);
            let text = without_container_prefix(text.trim());
            // Servers escape it, so it can only stand between requests, of which all but the first would be lost.
            if self.lines == 1 && text.contains('\r') {
                return Err(format!("{}:1: its lines end in CR alone; convert them to LF", self.name));
            }
            let line =
                if text.starts_with('{') { json::read(text, reader) } else { combined::read(text, reader) };
            if let Some(line) = line {
                self.latest = Some(line.at);
                return Ok(Some(line));
            }
            if !text.is_empty() {
                self.skipped += 1;
                self.first_skipped.get_or_insert_with(|| {
                    (format!("{}:{}", self.name, self.lines), text.chars().take(200).collect())
                });
            }
        }
        // A quiet hour's file may hold nothing but a scanner's junk, in a format that is known.
        match self.first_skipped.as_ref().filter(|_| self.latest.is_none()) {
            Some((place, start)) if self.skipped >= MAX_UNKNOWN || !combined::has_time(start, reader) => {
                Err(unknown_format(place, start))
            }
            _ => Ok(None),
        }
    }
}

/// A Kubernetes node puts `TIME stdout F ` before each line.
fn without_container_prefix(text: &str) -> &str {
    let after_time = text.split_once(' ').map_or("", |(_, rest)| rest);
    after_time.strip_prefix("stdout F ").or_else(|| after_time.strip_prefix("stderr F ")).unwrap_or(text)
}

fn unknown_format(place: &str, start: &str) -> String {
    let is_balancer = start.split(' ').take(2).any(|word| word.parse::<jiff::Timestamp>().is_ok())
        && start.split(' ').any(|word| line::address(word).is_some() && word.contains(':'));
    let guess = match start {
        _ if start.starts_with("#Version") || start.starts_with("#Fields") => {
            "it looks like a log of CloudFront, or another in the W3C format"
        }
        _ if is_balancer => "it looks like a log of an AWS load balancer",
        _ => "no line is a request",
    };
    format!(
        "{place}: the file is in no format that replay knows: {guess}; give the common or combined format of nginx or Apache, or \
         JSON lines from Caddy, Traefik or Envoy. It starts with {start:?}"
    )
}
