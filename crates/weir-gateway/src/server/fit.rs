//! Whether the limits of a file mean the same at each of its frontends.

use tower_weir::{
    BoxError, Diagnostic, Level,
    config::Config,
    internal::{self, Need},
};

use crate::{
    frontends::{ForwardAuth, proxy::OwnHeaders},
    plans,
};

/// The frontends that a file names. One that names none is an application's.
#[derive(Clone, Copy)]
pub(super) struct Open {
    pub(super) proxy: bool,
    pub(super) forward_auth: bool,
    pub(super) envoy: bool,
}

impl Open {
    /// Fails for what a frontend cannot do, and warns of what it does in another way.
    pub(super) fn check(self, config: &Config) -> Result<Vec<Diagnostic>, BoxError> {
        let mut warnings = Vec::new();
        if !self.proxy && (self.forward_auth || self.envoy) {
            for key in ["listen", "upstream_timeout"] {
                refuse(config, key, "it is for the proxy alone; add `upstream`, or remove it")?;
            }
        }
        if self.proxy || self.forward_auth {
            check_credits_are_kept(config)?;
            if let Some(limit) = internal::needing(config, |need| need == Need::Router).next() {
                let fix = "add the routes as `paths`";
                return Err(format!(
                    "{limit} is keyed by route, and the gateway has no router to say which; {fix}"
                )
                .into());
            }
        } else if self.envoy && internal::limits(&config.rules()).next().is_some() {
            let fix = "unless an application loads this file too, move them to its YAML";
            warnings.push(format!("[envoy] applies no [[limit]]; {fix}"));
        }
        if self.forward_auth {
            self.check_forward_auth(config, &mut warnings)?;
        }
        Ok(warnings.into_iter().map(|text| internal::diagnostic(Level::Warning, None, text)).collect())
    }

    /// Does the same for the keys with which a seller sells plans.
    pub(super) fn check_plans(
        self,
        config: &Config,
        plans: &plans::Settings,
        headers: &OwnHeaders,
    ) -> Result<Vec<Diagnostic>, BoxError> {
        let rules = config.rules();
        if !internal::uses_lookup(&rules) {
            refuse(
                config,
                "lookup.url",
                r#"no limit uses it; give one a key such as "lookup:org", or remove [lookup]"#,
            )?;
        }
        if !self.proxy {
            if let Some(name) = internal::keys_of(config, "upstream_headers").next() {
                let problem = "it is for the proxy alone; add `upstream`, or remove it";
                refuse(config, &format!("upstream_headers.{name}"), problem)?;
            }
            if let Some(limit) =
                internal::needing(config, |need| need == Need::Cost).next().filter(|_| !self.forward_auth)
            {
                return Err(
                    format!("{limit} has `settle`, which only the proxy can do; add `upstream`").into()
                );
            }
        }

        let mut warnings = Vec::new();
        if plans.has_unused_notify() {
            warnings.push("[notify] gets no event, as no limit has `notify_at`".to_owned());
        }
        let credential = headers.names().find(|name| internal::names_a_credential(name.as_str()));
        if let Some(name) = credential.filter(|_| plans.has_lookup() && !internal::always_needs_plan(&rules))
        {
            warnings.push(format!(
                "some requests need no key, and `upstream_headers` gives them your `{name}` too; to have every request \
                 checked, add a limit that has a key such as \"lookup:org\" and no `paths`"
            ));
        }
        Ok(warnings.into_iter().map(|text| internal::diagnostic(Level::Warning, None, text)).collect())
    }

    fn check_forward_auth(self, config: &Config, warnings: &mut Vec<String>) -> Result<(), BoxError> {
        const BLIND: &str = "which `forward_auth` cannot do, as it never sees the response";
        if !internal::trusts_any(internal::client_ip(&config.rules())) {
            let problem = r#"only trusted proxies may call it; name yours in [client_ip], as in trusted_proxies = ["127.0.0.1"]"#;
            refuse(config, "forward_auth", problem)?;
        }
        if let Some(limit) = internal::needing(config, |need| need == Need::End).next() {
            let fix = "remove it, or serve it from a file that has only `upstream`";
            return Err(format!("{limit} counts requests in flight, {BLIND}; {fix}").into());
        }
        if let Some(limit) = internal::needing(config, |need| need == Need::Cost).next() {
            let fix = "remove `settle`, or serve it from a file that has only `upstream`";
            return Err(format!("{limit} is settled at its true cost, {BLIND}; {fix}").into());
        }
        for limit in internal::needing(config, |need| need == Need::Status) {
            let problem = format!("{limit} counts only some statuses, {BLIND}");
            if !self.proxy {
                return Err(format!("{problem}; remove that, or use `upstream`").into());
            }
            warnings.push(format!("{problem}; there, every call counts"));
        }
        let patience = ForwardAuth::PATIENCE;
        for limit in internal::needing(config, |need| matches!(need, Need::Time(time) if time > patience)) {
            warnings.push(format!(
                "{limit} can hold a request back for longer than a proxy waits for `forward_auth`; there, one that \
                 would wait over {patience:?} gets 429"
            ));
        }
        Ok(())
    }
}

fn check_credits_are_kept(config: &Config) -> Result<(), BoxError> {
    for limit in internal::limits(&config.rules()).filter(|limit| internal::has_credits(limit)) {
        let fix = match (internal::uses_redis(config), internal::is_per_instance(limit)) {
            (false, _) => "add a [store]",
            (true, true) => "remove its `scope`",
            (true, false) => continue,
        };
        let name = limit.name();
        return Err(format!(
            "limit {name:?} has credits and is counted in memory, so each restart would refill them; {fix}"
        )
        .into());
    }
    Ok(())
}

/// Fails at the line of `key`, if the file has it.
pub(super) fn refuse(config: &Config, key: &str, problem: &str) -> Result<(), BoxError> {
    Ok(internal::setting(config, key, |_| Err::<(), _>(problem)).map(drop)?)
}
