use std::{io::Write, path::Path};

use tower_weir::{BoxError, internal};

use super::note::line;
use crate::{plans, server::Settings};

pub(crate) async fn run(file: &Path, connect: bool) -> Result<String, BoxError> {
    let settings = Settings::load(file)?;
    let config = &settings.config;
    let mut diagnostics = Vec::from_iter(config.diagnostics().iter().chain(&settings.diagnostics));
    diagnostics.sort_by_key(|diagnostic| diagnostic.level());
    let mut report: String = diagnostics.into_iter().map(line).collect();
    if connect {
        let examined = internal::examine_store(config, settings.envoy_limits()).await?;
        report += &examined.to_string();
        if let Some(error) = examined.error() {
            let _ = std::io::stdout().write_all(report.as_bytes());
            return Err(format!("limits would not be enforced: {error}").into());
        }
        match plans::try_service(&settings.plans).await {
            Some(Ok(finding)) => report += &format!("lookup: {finding}\n"),
            Some(Err(cause)) => {
                let _ = std::io::stdout().write_all(report.as_bytes());
                return Err(format!("the lookup failed, so callers would get 503: {cause}").into());
            }
            None => {}
        }
    }
    let store = if internal::uses_redis(config) { "in Redis" } else { "in memory" };
    let note = if settings.listeners().next().is_some() {
        ""
    } else {
        "; `weir serve` would also need `upstream`, `forward_auth` or [envoy]"
    };
    Ok(format!("{report}{}: ok, counting {store}{note}\n", file.display()))
}
