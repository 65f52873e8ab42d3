//! What a source of keys needs, and what it can give. None of this looks at a request.

use http::HeaderName;

use super::{
    key_by::{KeyBy, Kind},
    named::{check_header, check_name, names_a_credential},
};
use crate::model::{ConfigError, Key};

const MAX_PARTS: usize = 16;

impl KeyBy {
    /// The parts of the key that are not tuples, in order.
    pub(super) fn leaves(&self) -> Vec<&Kind> {
        match &self.0 {
            Kind::Tuple(all) => all.iter().flat_map(Self::leaves).collect(),
            leaf => vec![leaf],
        }
    }

    fn has_leaf(&self, is_wanted: fn(&Kind) -> bool) -> bool {
        match &self.0 {
            Kind::Tuple(all) => all.iter().any(|part| part.has_leaf(is_wanted)),
            leaf => is_wanted(leaf),
        }
    }

    pub(crate) fn has_lookups(&self) -> bool {
        self.has_leaf(|kind| matches!(kind, Kind::Lookup(_)))
    }

    pub(crate) fn has_plan_ids(&self) -> bool {
        self.has_leaf(|kind| matches!(kind, Kind::PlanId(_)))
    }

    #[cfg(feature = "toml")]
    pub(crate) fn has_only_plan_ids(&self) -> bool {
        !self.has_leaf(|kind| !matches!(kind, Kind::PlanId(_)))
    }

    pub(crate) fn has_extractors(&self) -> bool {
        self.has_leaf(|kind| matches!(kind, Kind::Extractor(_)))
    }

    pub(crate) fn has_route(&self) -> bool {
        self.has_leaf(|kind| matches!(kind, Kind::Route))
    }

    /// Whether the application's own code makes the key.
    pub(crate) fn is_custom(&self) -> bool {
        self.has_leaf(|kind| {
            matches!(kind, Kind::Extension { .. } | Kind::Closure(_) | Kind::Lookup(_) | Kind::Extractor(_))
        })
    }

    /// Whether `key` is of the kind that this makes.
    pub(crate) fn can_give(&self, key: &Key) -> bool {
        let starts: &[&str] = match self.0 {
            Kind::Ip => &["ip:"],
            Kind::Global => &["global"],
            Kind::Route => &["route:", "h:"],
            Kind::Host | Kind::PathParameter(_) | Kind::HeaderId(_) | Kind::PlanId(_) => &["id:", "h:"],
            Kind::PathSecret(_) | Kind::Header(_) | Kind::Bearer | Kind::Query(_) | Kind::Cookie(_) => {
                &["s:"]
            }
            Kind::Tuple(_) => &["(", "h:"],
            Kind::Extension { .. } | Kind::Closure(_) | Kind::Lookup(_) | Kind::Extractor(_) => return true,
        };
        starts.iter().any(|start| key.as_str().starts_with(start))
    }

    /// Stands for the form in which its keys are stored, if that is known. Under another form, every client has another key.
    pub(crate) fn stored_form(&self) -> Option<String> {
        let form = match &self.0 {
            Kind::Ip => "ip",
            Kind::Global => "global",
            Kind::Route => "route",
            Kind::Host | Kind::PathParameter(_) | Kind::HeaderId(_) | Kind::PlanId(_) => "id",
            Kind::PathSecret(_) | Kind::Header(_) | Kind::Bearer | Kind::Query(_) | Kind::Cookie(_) => {
                "secret"
            }
            Kind::Tuple(parts) => {
                return Some(parts.iter().map(Self::stored_form).collect::<Option<Vec<_>>>()?.join(","));
            }
            Kind::Extension { .. } | Kind::Closure(_) | Kind::Lookup(_) | Kind::Extractor(_) => return None,
        };
        Some(form.to_owned())
    }

    /// Fails for a name that no request has, and for a credential that would be stored in clear.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let in_clear = |fix: String| {
            Err(ConfigError::new(format!(
                "{self} would put a credential in Redis and the log in clear; {fix}"
            )))
        };
        let leaves = self.leaves();
        if leaves.len() > MAX_PARTS {
            return Err(ConfigError::new(format!("a key has up to {MAX_PARTS} parts; remove some")));
        }
        leaves.into_iter().try_for_each(|kind| match kind {
            Kind::HeaderId(name) if names_a_credential(name.as_str()) => {
                in_clear(format!("write \"header:{name}\", or call `KeyBy::header`"))
            }
            Kind::PathParameter(name) if names_a_credential(name) => in_clear(format!(
                "write \"path-secret:{name}\" or call `KeyBy::path_secret`, or rename the parameter if it is no secret"
            )),
            Kind::PlanId(name) if names_a_credential(name) => {
                in_clear("have the service give an id that is no secret, such as `org`".to_owned())
            }
            Kind::Header(name) | Kind::HeaderId(name) => check_header(name),
            Kind::Query(name) | Kind::Cookie(name) => check_name(name),
            _ => Ok(()),
        })
    }

    /// The headers that the key is read from.
    pub(crate) fn headers(&self) -> Vec<&HeaderName> {
        match &self.0 {
            Kind::Header(name) | Kind::HeaderId(name) => vec![name],
            Kind::Tuple(all) => all.iter().flat_map(Self::headers).collect(),
            _ => Vec::new(),
        }
    }

    /// The headers that it reads, with the standard headers that a part stands for.
    pub(crate) fn all_headers(&self) -> Vec<HeaderName> {
        let standard = self.leaves().into_iter().filter_map(|kind| match kind {
            Kind::Host => Some(http::header::HOST),
            Kind::Bearer => Some(http::header::AUTHORIZATION),
            Kind::Cookie(_) => Some(http::header::COOKIE),
            _ => None,
        });
        standard.chain(self.headers().into_iter().cloned()).collect()
    }

    pub(crate) fn path_parameters(&self) -> impl Iterator<Item = &str> {
        self.leaves().into_iter().filter_map(|kind| {
            if let Kind::PathParameter(name) | Kind::PathSecret(name) = kind {
                Some(name.as_str())
            } else {
                None
            }
        })
    }

    pub(crate) fn can_be_missing(&self) -> bool {
        self.has_leaf(|kind| !matches!(kind, Kind::Ip | Kind::Global))
    }
}
