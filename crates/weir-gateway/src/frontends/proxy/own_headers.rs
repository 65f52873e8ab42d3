//! The headers of `upstream_headers`, which replace the client's.

use http::{HeaderName, HeaderValue, request::Parts};
use tower_weir::{
    ConfigError, Rules,
    config::Config,
    internal::{self, Plan},
};

use crate::header_table;

#[derive(Clone)]
pub(crate) struct OwnHeaders {
    headers: Vec<(HeaderName, Template)>,
    /// The rules that say where a customer's credential is, if the upstream must not see that.
    hides_credentials_of: Option<Rules>,
}

#[derive(Clone)]
enum Template {
    Fixed(HeaderValue),
    /// A text, and then pairs of an id's name and the text after it.
    WithIds(String, Vec<(String, String)>),
}

impl OwnHeaders {
    pub(crate) fn read(config: &Config) -> Result<Self, ConfigError> {
        let uses_lookup = internal::uses_lookup(&config.rules());
        let read = |text: &str| match Template::read(text)? {
            Template::WithIds(..) if !uses_lookup => {
                Err(r#"no request is looked up; add [lookup], and a limit with a key such as "lookup:org""#
                    .to_owned())
            }
            template => Ok(template),
        };
        let headers = header_table::read(config, "upstream_headers", read)?;

        // An upstream that gets the seller's own credential is somebody else's, so it must never get a customer's.
        let has_credential = headers.iter().any(|(name, _)| internal::names_a_credential(name.as_str()));
        Ok(Self { headers, hides_credentials_of: has_credential.then(|| config.rules()) })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &HeaderName> {
        self.headers.iter().map(|(name, _)| name)
    }

    /// The names of the ids that the headers take from the caller's plan.
    pub(crate) fn ids(&self) -> Vec<String> {
        let pairs = self.headers.iter().flat_map(|(_, template)| match template {
            Template::Fixed(_) => &[][..],
            Template::WithIds(_, pairs) => pairs,
        });
        pairs.map(|(id, _)| id.clone()).collect()
    }

    /// A header that is empty, or needs a plan that was not looked up, is only removed.
    pub(super) fn apply(&self, request: &mut Parts) {
        if let Some(rules) = &self.hides_credentials_of {
            internal::remove_credentials(rules, request);
        }
        for (name, template) in &self.headers {
            match template.fill(Plan::of(request)).filter(|value| !value.is_empty()) {
                Some(value) => request.headers.insert(name, value),
                None => request.headers.remove(name),
            };
        }
    }
}

impl Template {
    fn read(text: &str) -> Result<Self, String> {
        const FORM: &str = "write an id of the lookup's answer as {lookup:NAME}, such as {lookup:org}";
        let whole = header_table::value(text)?;
        let mut pieces = text.split("{lookup:");
        let start = pieces.next().unwrap_or_default();
        let mut pairs = Vec::new();
        for piece in pieces {
            let (id, after) = piece.split_once('}').filter(|(id, _)| !id.trim().is_empty()).ok_or(FORM)?;
            pairs.push((id.trim().to_owned(), after.to_owned()));
        }
        // Another spelling would be sent as it stands, and every customer would look the same to the upstream.
        if text.to_lowercase().replace(' ', "").matches("{lookup").count() != pairs.len() {
            return Err(FORM.to_owned());
        }
        Ok(if pairs.is_empty() { Self::Fixed(whole) } else { Self::WithIds(start.to_owned(), pairs) })
    }

    fn fill(&self, plan: Option<&Plan>) -> Option<HeaderValue> {
        match self {
            Self::Fixed(value) => Some(value.clone()),
            Self::WithIds(start, pairs) => {
                let mut text = start.clone();
                for (id, after) in pairs {
                    text.extend([plan?.id(id)?, after]);
                }
                HeaderValue::from_bytes(text.as_bytes()).ok()
            }
        }
    }
}
