//! A request's target as another server has reported it.

use http::Uri;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Servers take bytes that a URI may not hold, and such a request must still be counted.
pub(crate) fn read(bytes: &[u8]) -> Option<Uri> {
    // A URI drops its fragment, but keeps the memory.
    let bytes = bytes.split(|&byte| byte == b'#').next()?;
    let target = Uri::try_from(bytes).or_else(|_| percent_encode(bytes, UNSAFE).to_string().parse());
    target.ok().filter(|target| target.path().starts_with('/') || target.path() == "*")
}
