//! A table of headers in the rules file, such as `upstream_headers`.

use http::{HeaderName, HeaderValue};
use tower_weir::{ConfigError, config::Config, internal};

/// These describe one connection or one body, so the gateway sets them itself.
const FRAMING: [&str; 8] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Reads each header of the `table` with `parse`. Values are often secrets, so no error quotes one.
pub(crate) fn read<T>(
    config: &Config,
    table: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<(HeaderName, T)>, ConfigError> {
    let mut headers: Vec<(HeaderName, T)> = Vec::new();
    for written in internal::keys_of(config, table) {
        let header = internal::setting(config, &format!("{table}.{written}"), |text| {
            let name: HeaderName =
                written.trim().parse().map_err(|_| "the name is invalid; write one such as x-org")?;
            if FRAMING.contains(&name.as_str()) {
                return Err("the gateway sets this header itself; remove it".to_owned());
            }
            if headers.iter().any(|(known, _)| *known == name) {
                return Err(
                    "the table has this header twice, as letter case does not count; remove one".to_owned()
                );
            }
            Ok((name, parse(text.trim())?))
        })?;
        headers.extend(header);
    }
    Ok(headers)
}

pub(crate) fn value(text: &str) -> Result<HeaderValue, String> {
    let mut value = HeaderValue::from_bytes(text.as_bytes())
        .map_err(|_| "the value has a line break or another control character; remove it")?;
    value.set_sensitive(true);
    Ok(value)
}
