//! Diagnostics, as the commands print them.

use std::{fmt::Display, io::Write};

use tower_weir::{Diagnostic, Level, internal};

pub(super) fn line(diagnostic: &Diagnostic) -> String {
    format!("{}: {diagnostic}\n", diagnostic.level())
}

pub(super) fn new_note(text: impl Display) -> Diagnostic {
    internal::diagnostic(Level::Note, None, text.to_string())
}

/// Says something beside the result, on standard error, so that JSON on standard output stays whole.
pub(super) fn note(text: impl Display) {
    let _ = std::io::stderr().write_all(line(&new_note(text)).as_bytes());
}
