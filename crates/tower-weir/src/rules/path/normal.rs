//! The readings of a path besides the one that was sent.

use std::borrow::Cow;

use http::Method;
use percent_encoding::{percent_decode, percent_decode_str};
use smallvec::{SmallVec, smallvec};

/// Percent-decoded, with `\` as `/`, in lower case, and without `;parameters`, dot segments, and
/// repeated or trailing slashes.
pub(super) fn form(path: &str) -> String {
    join(&decode(path).split(['/', '\\']).map(str::to_owned).collect::<Vec<_>>(), Dots::LAST)
}

/// `path` with nothing changed but how it spells text outside ASCII. A request has to escape that, in
/// either letter case, while a pattern or a person need not.
pub(super) fn as_sent(path: &str) -> Cow<'_, str> {
    if !path.contains('%') {
        return path.into();
    }
    let mut bytes = Vec::new();
    let mut rest = path.as_bytes();
    while let Some(&first) = rest.first() {
        let escaped = rest.get(..3).and_then(|escape| percent_decode(escape).next());
        let (byte, length) = match escaped {
            Some(byte) if first == b'%' && !byte.is_ascii() => (byte, 3),
            _ => (first, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8(bytes).map_or(path.into(), Cow::Owned)
}

/// The normal form first, and then whatever else comes of taking its steps in another order, as
/// servers do. There are 12 at most.
pub(super) fn readings(path: &str) -> SmallVec<[Cow<'_, str>; 1]> {
    let plain =
        |byte: u8| byte.is_ascii() && !byte.is_ascii_uppercase() && !matches!(byte, b'%' | b'\\' | b';');
    let mut segments = path.split('/');
    if path.bytes().all(plain)
        && segments.next() == Some("")
        && segments.all(|segment| !matches!(segment, "" | "." | ".."))
    {
        return smallvec![Cow::Borrowed(path)];
    }

    // For a router that splits before it decodes, `/users/a%2Fb` has two segments.
    let split_first = |separators: &[char]| {
        path.split(separators).map(|segment| decode(segment).replace('/', "%2f")).collect()
    };
    let mut splits: Vec<Vec<String>> = vec![decode(path).split(['/', '\\']).map(str::to_owned).collect()];
    if path.contains(['%', '\\']) {
        splits.extend([split_first(&['/', '\\']), split_first(&['/'])]);
    }
    let mut readings = SmallVec::new();
    for segments in splits {
        let climbs = segments.iter().any(|segment| segment.starts_with(".."));
        for dots in &Dots::ALL[..if climbs { Dots::ALL.len() } else { 1 }] {
            let reading = Cow::Owned(join(&segments, *dots));
            if !readings.contains(&reading) {
                readings.push(reading);
            }
        }
    }
    readings
}

/// Rails also serves `/login` as `/login.json`, or with any other suffix. A GET may be for a file such as `/login.css`,
/// so there only the formats of data count.
pub(super) fn without_format<'a>(path: &'a str, method: &Method) -> Option<&'a str> {
    let (start, format) = path.rsplit_once('.')?;
    let is_data = ["csv", "html", "json", "xml"].contains(&format);
    (!format.contains('/') && !start.ends_with('/') && (is_data || !method.is_safe())).then_some(start)
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().chars().flat_map(char::to_lowercase).collect()
}

/// What is still there when `..` is resolved: `/a/;x/../b` can be `/b` or `/a/b`.
#[derive(Clone, Copy)]
struct Dots {
    parameters: bool,
    empty_segments: bool,
}

impl Dots {
    const LAST: Self = Self { parameters: false, empty_segments: false };
    const ALL: [Self; 4] = [
        Self::LAST,
        Self { parameters: false, empty_segments: true },
        Self { parameters: true, empty_segments: false },
        Self { parameters: true, empty_segments: true },
    ];
}

fn join(segments: &[String], dots: Dots) -> String {
    fn bare(segment: &str) -> &str {
        segment.split(';').next().unwrap_or_default()
    }
    let mut kept = Vec::new();
    for segment in segments {
        match if dots.parameters { segment } else { bare(segment) } {
            "" if !dots.empty_segments => {}
            "." => {}
            ".." => drop(kept.pop()),
            segment => kept.push(bare(segment)),
        }
    }
    kept.retain(|segment| !segment.is_empty());
    format!("/{}", kept.join("/"))
}
