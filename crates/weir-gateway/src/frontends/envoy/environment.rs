//! The original's settings. Weir reads none from the environment, so one that is set there gets a warning.

use std::env;

use tower_weir::{Diagnostic, Level, config::Config, internal};

/// The keys of `[envoy]` that the original has as variables, in capitals.
pub(super) const SWITCHES: [&str; 5] = [
    "shadow_mode",
    "quota_mode",
    "merge_domain_config",
    "response_dynamic_metadata",
    "use_calendar_month_rate_limit",
];

const NAMED_HEADERS: &str = "set `enable_x_ratelimit_headers` in Envoy's filter, whose names are fixed";

/// Each other variable that changes what a client sees, the value with which it does not, and what to do instead.
const OTHERS: [[&str; 3]; 7] = [
    ["STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT", "false", "set `count_denied: false` in each `rate_limit`"],
    ["CONFIG_TYPE", "file", "Weir has no xDS, so put the rules in the files that `rules` names in [envoy]"],
    ["CACHE_KEY_PREFIX", "", "set `prefix` in [store]"],
    ["LIMIT_RESPONSE_HEADERS_ENABLED", "false", "set `enable_x_ratelimit_headers` in Envoy's filter"],
    ["LIMIT_LIMIT_HEADER", "", NAMED_HEADERS],
    ["LIMIT_REMAINING_HEADER", "", NAMED_HEADERS],
    ["LIMIT_RESET_HEADER", "", NAMED_HEADERS],
];

pub(super) fn review(config: &Config, diagnostics: &mut Vec<Diagnostic>) {
    let mut warn = |variable: &str, fix: &str| {
        let text = format!("{variable} is set in the environment, which Weir does not read; {fix}");
        diagnostics.push(internal::diagnostic(Level::Warning, None, text));
    };
    for key in SWITCHES {
        let is_ours = internal::setting(config, &format!("envoy.{key}"), |_| Ok::<_, String>(())) != Ok(None);
        if !is_ours && env::var_os(key.to_uppercase()).is_some() {
            warn(&key.to_uppercase(), &format!("set `{key}` in [envoy]"));
        }
    }
    for [variable, usual, fix] in OTHERS {
        if env::var(variable).is_ok_and(|value| !value.is_empty() && !value.eq_ignore_ascii_case(usual)) {
            warn(variable, fix);
        }
    }
}
