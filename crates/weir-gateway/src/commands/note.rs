use std::io::Write;

/// Says something beside the result, on standard error, so that JSON on standard output stays whole.
pub(super) fn note(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "note: {text}");
}
