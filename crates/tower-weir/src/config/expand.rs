//! `${VAR}` in strings.

use crate::error::ConfigError;

/// Runs `parse` on the expanded text. A variable may be a secret, so an error shows the text as it was
/// written, and not the value.
pub(super) fn parse<T>(
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let value = expand(text)?;
    parse(&value).map_err(|error| if value == text { error } else { error.showing(text) })
}

/// Replaces each `${VAR}` with its value, once, and `$${` with `${`. The text may be a secret, so
/// errors name only the variable.
pub(super) fn expand(text: &str) -> Result<String, ConfigError> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let is_name =
            |name: &str| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        let (name, after) = after.split_once('}').filter(|(name, _)| is_name(name)).ok_or_else(|| {
            ConfigError::new(
                "malformed variable; write ${NAME}, with letters, digits and _, or $${ for a literal ${",
            )
        })?;
        let value = std::env::var(name).map_err(|error| {
            let problem = if error == std::env::VarError::NotPresent { "is not set" } else { "is not UTF-8" };
            ConfigError::new(format!("the variable {name} {problem}; export it, or write the value here"))
        })?;
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}
