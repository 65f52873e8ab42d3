//! The readings of a path besides the one that was sent.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Percent-decoded, with `\` as `/`, in lower case, and without `;parameters`, dot segments, and
/// repeated or trailing slashes.
pub(super) fn form(path: &str) -> Cow<'_, str> {
    let plain =
        |byte: u8| byte.is_ascii() && !byte.is_ascii_uppercase() && !matches!(byte, b'%' | b'\\' | b';');
    let mut segments = path.split('/');
    if path.bytes().all(plain)
        && segments.next() == Some("")
        && segments.all(|segment| !matches!(segment, "" | "." | ".."))
    {
        return Cow::Borrowed(path);
    }
    let decoded = decode(path);
    Cow::Owned(join(decoded.split(['/', '\\']).map(Cow::Borrowed)))
}

/// The normal form for a router that splits a path before it decodes it, where that differs: there
/// `/Users/a%2Fb` has two segments.
pub(super) fn split_first(path: &str) -> Option<String> {
    let differs = path.contains(['%', '\\']) && decode(&path.replace('/', "")).contains(['/', '\\']);
    differs.then(|| join(path.split('/').map(|segment| Cow::Owned(decode(segment).replace('/', "%2f")))))
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().chars().flat_map(char::to_lowercase).collect()
}

fn join<'a>(segments: impl Iterator<Item = Cow<'a, str>>) -> String {
    let mut path = String::new();
    for segment in segments {
        match segment.split(';').next().unwrap_or_default() {
            "" | "." => {}
            ".." => path.truncate(path.rfind('/').unwrap_or(0)),
            segment => path.extend(["/", segment]),
        }
    }
    if path.is_empty() { "/".to_owned() } else { path }
}
