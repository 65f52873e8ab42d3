//! Notices a rule whose key is never there, which is nearly always a mistake in its name or its wiring.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use http::{HeaderName, request::Parts};

use super::{modes::MissingKey, rule::Rule};
use crate::{extract::named::plain_header, observe::metrics};

/// The warning comes when this many requests, and no others, have lacked the key.
const FIRST_REQUESTS: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct KeyWatch {
    is_settled: AtomicBool,
    misses: AtomicU32,
}

impl KeyWatch {
    pub(super) fn record(&self, rule: &Rule, request: &Parts, had_key: bool) {
        if !had_key && rule.missing_key != MissingKey::Reject {
            metrics::key_fallbacks(rule.limit.name(), 1);
        }
        // Only a load, after the first requests, so that the cores do not contend for this.
        if self.is_settled.load(Relaxed) {
            return;
        }
        if had_key {
            self.is_settled.store(true, Relaxed);
        } else if self.misses.fetch_add(1, Relaxed) + 1 == FIRST_REQUESTS {
            self.is_settled.store(true, Relaxed);
            warn(rule, request);
        }
    }
}

fn warn(rule: &Rule, request: &Parts) {
    let result = match rule.missing_key {
        MissingKey::Ip => "counted by address",
        MissingKey::Skip => "not limited",
        MissingKey::Reject => "rejected",
    };
    let likely_header = rule.needed().headers().into_iter().find_map(|wanted| likely_header(wanted, request));
    let hint = match (rule.needed().missing_extension(request), likely_header) {
        (Some(type_name), _) => format!(
            "; the extension `{type_name}` must be inserted before the rate limit runs, so check the order of the \
             layers: on an axum Router, the one that is added last runs first"
        ),
        (None, Some(name)) => format!("; did you mean \"header:{name}\"?"),
        (None, None) => String::new(),
    };
    tracing::warn!(
        limit = rule.limit.name(),
        key = %rule.needed(),
        "none of the first {FIRST_REQUESTS} requests had the limit's key, so they were {result}{hint}"
    );
}

/// A header of the request whose name is nearly the `wanted` one.
fn likely_header<'a>(wanted: &HeaderName, request: &'a Parts) -> Option<&'a HeaderName> {
    let plain = plain_header(wanted);
    let is_near = |name: &&HeaderName| {
        *name != wanted
            && name.as_str().len() < 64
            && strsim::damerau_levenshtein(&plain, &plain_header(name)) <= 2
    };
    request.headers.keys().find(is_near)
}
