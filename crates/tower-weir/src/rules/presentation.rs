//! How the rules want a rejection to look.

use http::{HeaderValue, Uri};

use crate::model::ConfigError;

#[derive(Clone, Debug, Default)]
pub(crate) struct Presentation {
    /// The origins whose pages may read a rejection, or `*` for all.
    pub(crate) origins: Vec<HeaderValue>,
    /// The content type and the text of a denial.
    pub(crate) body: Option<(HeaderValue, String)>,
}

/// An origin as a browser sends it.
pub(super) fn origin(text: &str) -> Result<HeaderValue, ConfigError> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = |uri: Uri| {
        uri.scheme().is_some()
            && uri.path_and_query().is_none_or(|rest| rest == "/")
            && !origin.contains(['*', '@'])
    };
    let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
    let value = origin.strip_suffix(default_port).unwrap_or(&origin).parse().ok();
    value.filter(|_| origin == "*" || origin.parse().is_ok_and(is_origin)).ok_or_else(|| {
        ConfigError::invalid(
            "origin",
            text,
            r#"write a scheme and a host, such as "https://app.example.com", or "*" for all"#,
        )
    })
}
