//! Option words as people type them, and suggestions for the ones they mistype.

use super::error::{ConfigError, quote};

/// A setting that is one of a few words, as the rules file writes them.
pub(crate) trait Word: Copy + PartialEq + 'static {
    /// What an error calls the setting.
    const SETTING: &str;
    const WORDS: &[(&str, Self)];

    fn read(text: &str) -> Result<Self, ConfigError> {
        choose(Self::SETTING, text, Self::WORDS)
    }

    fn word(self) -> &'static str {
        let found = Self::WORDS.iter().find(|(_, value)| *value == self);
        debug_assert!(found.is_some(), "a {} lacks its word", Self::SETTING);
        found.map_or("", |(word, _)| word)
    }
}

/// Picks `text` from `options`, ignoring letter case and reading `_` as `-`.
pub(crate) fn choose<T: Copy>(what: &str, text: &str, options: &[(&str, T)]) -> Result<T, ConfigError> {
    let word = text.trim().to_ascii_lowercase().replace('_', "-");
    match options.iter().find(|(name, _)| *name == word) {
        Some(&(_, value)) => Ok(value),
        None => Err(unknown(what, text, options.iter().map(|(name, _)| *name))),
    }
}

/// The error for a word that is none of `known`.
pub(crate) fn unknown<'a>(what: &str, text: &str, known: impl Iterator<Item = &'a str>) -> ConfigError {
    const LISTED: usize = 30;
    let known: Vec<&str> = known.collect();
    // Edit distance takes quadratic time, so only the start of a long text is compared.
    let typed: String = text.chars().take(64).collect::<String>().to_lowercase();
    let nearest = known
        .iter()
        .filter(|name| name.len() <= 128)
        .map(|name| (strsim::damerau_levenshtein(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3))
        .min();
    let fix = match nearest {
        Some((_, name)) => format!("did you mean {}?", quote(name)),
        None if known.is_empty() => "there are none".to_owned(),
        None => {
            let names: Vec<String> = known.iter().take(LISTED).map(|name| quote(name)).collect();
            let more = if known.len() > LISTED { ", …" } else { "" };
            format!("use one of {}{more}", names.join(", "))
        }
    };
    ConfigError::quoting(text, |text| format!("unknown {what} {text}; {fix}"))
}
