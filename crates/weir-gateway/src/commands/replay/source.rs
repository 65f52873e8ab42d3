//! One log, read a request at a time.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::{
    collector::{self, Collector},
    combined, envoy, json,
    line::{self, Line, Reader, Unread},
};

const MAX_LINE: u64 = 1 << 20;
/// A file is refused if it starts with this many lines that are no requests.
const MAX_UNKNOWN: u64 = 10_000;
const NO_REQUEST: &str = "no line is a request";

pub(super) struct Source {
    name: String,
    bytes: BufReader<Box<dyn Read + Send>>,
    buffer: Vec<u8>,
    collector: Collector,
    /// The service whose requests it has, if Compose wrote it.
    service: Option<String>,
    /// A request that comes so many more times.
    repeated: Option<(Line, u64)>,
    lines: u64,
    requests: u64,
    /// The time of its latest request.
    pub(super) latest: Option<u64>,
    pub(super) skipped: u64,
    /// The file and line of the first that was skipped.
    pub(super) first_skipped: Option<String>,
    /// What that line suggests, unless it is in a known format.
    guess: Option<&'static str>,
    /// The first line of a request whose client cannot be told, and how many there are.
    without_client: Option<(u64, u64)>,
}

/// Opens a log, where `-` is the standard input. Returns its name in messages, and its bytes.
pub(crate) fn open(path: &Path) -> Result<(String, Box<dyn Read + Send>), String> {
    if path == Path::new("-") {
        return Ok(("standard input".to_owned(), Box::new(io::stdin())));
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    Ok((name, Box::new(file)))
}

/// Turns a log's bytes into UTF-8, whether they are gzipped or not.
pub(crate) fn decode(
    name: &str,
    raw: Box<dyn Read + Send>,
) -> Result<BufReader<Box<dyn Read + Send>>, String> {
    let mut raw = BufReader::new(raw);
    let is_gzip =
        raw.fill_buf().map_err(|error| format!("cannot read {name}: {error}"))?.starts_with(&[0x1f]);
    let plain: Box<dyn Read + Send> =
        if is_gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
    Ok(BufReader::with_capacity(1 << 16, Box::new(text)))
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let (name, raw) = open(path)?;
        Self::new(name, raw)
    }

    pub(super) fn new(name: String, raw: Box<dyn Read + Send>) -> Result<Self, String> {
        let bytes = decode(&name, raw)?;
        Ok(Self {
            name,
            bytes,
            buffer: Vec::new(),
            collector: Collector::default(),
            service: None,
            repeated: None,
            lines: 0,
            requests: 0,
            latest: None,
            skipped: 0,
            first_skipped: None,
            guess: None,
            without_client: None,
        })
    }

    pub(super) fn next(&mut self, reader: &mut Reader) -> Result<Option<Line>, String> {
        if let Some((line, times @ 1..)) = &mut self.repeated {
            *times -= 1;
            return Ok(Some(line.clone()));
        }
        while (self.latest.is_some() || self.skipped < MAX_UNKNOWN) && self.read_line()? {
            let whole = String::from_utf8_lossy(&self.buffer);
            let unwrapped = self.collector.unwrap(&whole);
            if self.collector.held() as u64 > MAX_LINE {
                return Err(self.too_long());
            }
            let Some((text, times)) = unwrapped else { continue };
            let text = text.trim();
            // Servers escape it, so it can only stand between requests, of which all but the first would be lost.
            if self.lines == 1 && text.contains('\r') {
                return Err(format!("{}:1: its lines end in CR alone; convert them to LF", self.name));
            }
            let read = match text.as_bytes() {
                [b'{', ..] => json::read,
                [b'[', _, _, _, _, b'-', ..] => envoy::read,
                _ => combined::read,
            };
            match read(text, reader) {
                Ok(line) => {
                    if let Some(service) = collector::service(&whole)
                        && *self.service.get_or_insert_with(|| service.clone()) != service
                    {
                        return Err(format!(
                            "{}:{}: it has the requests of a second service, and one request may have passed both; collect the log of the one that has the limits",
                            self.name, self.lines
                        ));
                    }
                    (self.latest, self.requests) = (Some(line.at), self.requests + 1);
                    self.repeated = (times > 1).then(|| (line.clone(), times - 1));
                    return Ok(Some(line));
                }
                Err(_) if text.is_empty() || collector::is_remark(text) => {}
                Err(unread) => {
                    self.skipped += 1;
                    if unread == Unread::NoClient {
                        self.without_client.get_or_insert((self.lines, 0)).1 += 1;
                    }
                    if self.first_skipped.is_none() {
                        self.first_skipped = Some(format!("{}:{}", self.name, self.lines));
                        self.guess = (!combined::has_time(text, reader)).then(|| guess(&whole));
                    }
                }
            }
        }
        self.check().map(|()| None)
    }

    /// Says whether there was one.
    fn read_line(&mut self) -> Result<bool, String> {
        self.buffer.clear();
        self.lines += 1;
        match (&mut self.bytes).take(MAX_LINE + 1).read_until(b'\n', &mut self.buffer) {
            Ok(length) if length as u64 > MAX_LINE => {
                // One client's huge request must not spoil a real log.
                let is_skipped = self.latest.is_some()
                    && (self.buffer.ends_with(b"\n")
                        || (&mut self.bytes)
                            .take(15 * MAX_LINE)
                            .skip_until(b'\n')
                            .is_ok_and(|rest| (rest as u64) < 15 * MAX_LINE));
                self.buffer = b"too long".into();
                is_skipped.then_some(true).ok_or_else(|| self.too_long())
            }
            Ok(length) => Ok(length > 0),
            Err(error) => {
                Err(format!("{}:{}: cannot read on: {error}; is the file whole?", self.name, self.lines))
            }
        }
    }

    fn too_long(&self) -> String {
        format!("{}:{}: the line is over 1 MiB; is this an access log?", self.name, self.lines)
    }

    /// Refuses a file of which too little was understood. No line is quoted, as any can hold a secret.
    fn check(&self) -> Result<(), String> {
        // A few are usual, such as health checks without a forwarding header.
        if let Some((first, count)) = self.without_client.filter(|(_, count)| *count > self.requests / 10) {
            return Err(format!(
                "{}:{first}: the client of this request, and of {} more, cannot be told; log its address, and take off \
                 whatever else stands before a line",
                self.name,
                count - 1
            ));
        }
        // A quiet hour's file may hold nothing but a scanner's junk, in a format that is known.
        let guess = self.guess.or((self.skipped >= MAX_UNKNOWN).then_some(NO_REQUEST));
        match self.first_skipped.as_ref().zip(guess).filter(|_| self.latest.is_none()) {
            Some((place, guess)) => Err(format!(
                "{place}: the file is in no format that replay knows: {guess}; give the common or combined format of \
                 nginx or Apache, Envoy's default, or JSON lines from those, Caddy or Traefik"
            )),
            None => Ok(()),
        }
    }
}

/// What a file that starts with this line may be.
fn guess(start: &str) -> &'static str {
    let is_balancer = start.split(' ').take(2).any(|word| word.parse::<jiff::Timestamp>().is_ok())
        && start.split(' ').any(|word| line::address(word).is_some() && word.contains(':'));
    if start.starts_with("#Version") || start.starts_with("#Fields") {
        "it looks like a log of CloudFront, or another in the W3C format"
    } else if is_balancer {
        "it looks like a log of an AWS load balancer"
    } else {
        NO_REQUEST
    }
}
