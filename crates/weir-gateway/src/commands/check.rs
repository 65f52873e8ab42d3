use std::{io::Write, path::Path};

use tower_weir::BoxError;

use crate::server::Settings;

pub(crate) async fn run(file: &Path, connect: bool) -> Result<String, BoxError> {
    let settings = Settings::load(file)?;
    let config = &settings.config;
    let warnings = config.warnings().chain(settings.warnings.iter().map(String::as_str));
    let warnings = warnings.map(|warning| format!("warning: {warning}\n"));
    let mut report: String = warnings.chain(config.notes().map(|note| format!("note: {note}\n"))).collect();
    if connect {
        let examined = config.examine_store().await?;
        report += &examined.to_string();
        if let Some(error) = examined.error() {
            let _ = std::io::stdout().write_all(report.as_bytes());
            return Err(format!("limits would not be enforced: {error}").into());
        }
    }
    let store = if config.uses_redis() { "in Redis" } else { "in memory" };
    let note = if settings.listeners().next().is_some() {
        ""
    } else {
        "; `weir serve` would also need `upstream`, `forward_auth` or [envoy]"
    };
    Ok(format!("{report}{}: ok, counting {store}{note}\n", file.display()))
}
