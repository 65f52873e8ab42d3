//! What is allowed, and yet worth telling the person who wrote it.

use std::fmt;

/// A remark on something that works, but perhaps not as it was meant. `Display` gives its place, if it has one, and
/// its text. The text is for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    level: Level,
    pub(crate) place: Place,
    text: String,
}

/// How likely it is that a [`Diagnostic`] shows a mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// It is probably a mistake. Warnings are logged too.
    Warning,
    /// It is often meant in another way, and may well be right.
    Note,
}

/// What a diagnostic is about. Settings are named as in the rules file, whose reader turns them into lines.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "toml"), allow(dead_code))]
pub(crate) enum Place {
    Everything,
    Limit {
        index: usize,
        key: &'static str,
    },
    Section {
        name: &'static str,
        key: &'static str,
    },
    /// A file and a line, such as `weir.toml:7`.
    Line(String),
}

impl Diagnostic {
    pub(crate) fn new(level: Level, place: Place, text: impl Into<String>) -> Self {
        Self { level, place, text: text.into() }
    }

    pub(crate) fn warning(place: Place, text: impl Into<String>) -> Self {
        Self::new(Level::Warning, place, text)
    }

    pub(crate) fn note(place: Place, text: impl Into<String>) -> Self {
        Self::new(Level::Note, place, text)
    }

    /// Whether it is a warning or a note.
    pub fn level(&self) -> Level {
        self.level
    }

    /// Logs it, if it is a warning.
    pub(crate) fn log(&self) {
        if self.level == Level::Warning {
            tracing::warn!("{self}");
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Place::Line(line) = &self.place {
            write!(f, "{line}: ")?;
        }
        f.write_str(&self.text)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}
