//! How the rules want their headers and rejections to look.

use std::{collections::HashMap, str::FromStr};

use http::{HeaderValue, StatusCode, Uri};

use crate::model::{ConfigError, Word};

/// Which headers tell clients about their quota. The examples are for `api` = 100/min.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeaderStyle {
    /// `RateLimit-Limit: 100`, `RateLimit-Remaining: 50`, `RateLimit-Reset: 30` and
    /// `RateLimit-Policy: 100;w=60`.
    #[default]
    Draft6,
    /// `RateLimit: "api";r=50;t=30` and `RateLimit-Policy: "api";q=100;w=60`, as in drafts 8 to 11.
    Draft8,
    /// `RateLimit: "api";a=50;w=30`, with `;c=` if the cost is not 1, and the policy of `Draft8`.
    Draft12,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining`, and `X-RateLimit-Reset` in epoch seconds.
    XRateLimit,
    /// Only `Retry-After`, which every style sends with a denial.
    None,
}

impl Word for HeaderStyle {
    const SETTING: &str = "header style";
    const WORDS: &[(&str, Self)] = &[
        ("draft-6", Self::Draft6),
        ("draft-8", Self::Draft8),
        ("draft-12", Self::Draft12),
        ("x-ratelimit", Self::XRateLimit),
        ("none", Self::None),
    ];
}

impl FromStr for HeaderStyle {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::read(text)
    }
}

/// Styles that can go on one response.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Styles {
    pub(crate) draft: Option<HeaderStyle>,
    pub(crate) x_ratelimit: bool,
}

impl Default for Styles {
    fn default() -> Self {
        Self { draft: Some(HeaderStyle::Draft6), x_ratelimit: false }
    }
}

impl Styles {
    pub(crate) fn new(styles: &[HeaderStyle]) -> Result<Self, ConfigError> {
        let has = |style| styles.contains(&style);
        let mut drafts =
            [HeaderStyle::Draft6, HeaderStyle::Draft8, HeaderStyle::Draft12].into_iter().filter(|s| has(*s));
        let chosen = Self { draft: drafts.next(), x_ratelimit: has(HeaderStyle::XRateLimit) };
        if drafts.next().is_some() || has(HeaderStyle::None) && (chosen.draft.is_some() || chosen.x_ratelimit)
        {
            return Err(ConfigError::new(
                "these header styles cannot go together; choose one draft, with or without x-ratelimit, or none alone",
            ));
        }
        Ok(chosen)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Presentation {
    /// The origins whose pages may read a rejection, or `*` for all.
    pub(crate) origins: Vec<HeaderValue>,
    /// The content type and the text of a denial.
    pub(crate) body: Option<(HeaderValue, String)>,
    /// The limits that have a response of their own, by name.
    pub(crate) by_limit: HashMap<String, DenialResponse>,
}

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "toml"), allow(dead_code))]
pub(crate) struct DenialResponse {
    pub(crate) status: StatusCode,
    /// The content type and the text.
    pub(crate) body: Option<(HeaderValue, String)>,
}

pub(crate) fn content_type(text: &str) -> Result<HeaderValue, ConfigError> {
    let value = text.trim().parse().ok().filter(|_| text.contains('/'));
    value.ok_or_else(|| ConfigError::invalid("content type", text, r#"write one such as "text/html""#))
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
