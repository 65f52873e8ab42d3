//! `${VAR}` in strings.

use std::env::VarError;

use crate::model::ConfigError;

/// Runs `parse` on the expanded text. A variable may be a secret, so an error shows the text as it was
/// written, and not the value.
pub(super) fn parse<T>(
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let value = expand(text)?;
    parse(&value).map_err(|error| if value == text { error } else { error.showing(text) })
}

/// Replaces each `${VAR}` with its value, once, and `$${` with `${`. `${VAR:-text}` gives the text if the
/// variable is unset or empty. Any of it may be a secret, so errors name only the variable.
pub(super) fn expand(text: &str) -> Result<String, ConfigError> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or_else(malformed)?;
        let value = variable(inside)?;
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}

/// The value of what stands between `${` and `}`.
fn variable(inside: &str) -> Result<String, ConfigError> {
    let (name, default) = match inside.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (inside, None),
    };
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_name || inside.contains("${") {
        return Err(malformed());
    }
    let problem = match (std::env::var(name), default) {
        (Ok(value), Some(default)) if value.is_empty() => return Ok(default.to_owned()),
        (Ok(value), _) => return Ok(value),
        (Err(VarError::NotPresent), Some(default)) => return Ok(default.to_owned()),
        (Err(VarError::NotPresent), None) => "is not set",
        (Err(VarError::NotUnicode(_)), _) => "is not UTF-8",
    };
    Err(ConfigError::new(format!("the variable {name} {problem}; export it, or write the value here")))
}

fn malformed() -> ConfigError {
    ConfigError::new(
        "malformed variable; write ${NAME} or ${NAME:-default}, with letters, digits and _, or $${ for a literal ${",
    )
}
