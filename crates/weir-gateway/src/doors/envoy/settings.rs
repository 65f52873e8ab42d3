//! `[envoy]`, and the files that it names.

use std::{
    io,
    path::{Path, PathBuf},
};

use tower_weir::{BoxError, config::Config};

use super::{
    domains::Domains,
    fields::flag,
    file::{self, Options},
};

/// The original reads these from its environment, in capitals.
const SWITCHES: [&str; 5] = [
    "shadow_mode",
    "quota_mode",
    "merge_domain_config",
    "response_dynamic_metadata",
    "use_calendar_month_rate_limit",
];

#[derive(Default)]
pub(crate) struct Settings {
    pub(super) domains: Domains,
    pub(super) is_shadow: bool,
    pub(super) is_quota: bool,
    pub(super) sends_metadata: bool,
    pub(super) has_calendar_months: bool,
}

impl Settings {
    /// `file` is the rules file, which paths are relative to.
    pub(crate) fn read(config: &Config, file: &Path, warnings: &mut Vec<String>) -> Result<Self, BoxError> {
        let Some(domains) = load_domains(config, file, warnings)? else { return Ok(Self::default()) };
        for key in SWITCHES {
            let (variable, ours) = (
                key.to_uppercase(),
                config.gateway_setting(&format!("envoy.{key}"), |_| Ok::<_, String>(()))?,
            );
            if ours.is_none() && std::env::var_os(&variable).is_some() {
                warnings.push(format!(
                    "{variable} is set in the environment, which Weir does not read; set `{key}` in [envoy]"
                ));
            }
        }
        if domains.paths.is_empty() {
            warnings
                .push("[envoy]: its files have no limit, so only a descriptor's own limits apply".to_owned());
        }
        Ok(Self {
            domains,
            is_shadow: switch(config, "shadow_mode")?,
            is_quota: switch(config, "quota_mode")?,
            sends_metadata: switch(config, "response_dynamic_metadata")?,
            has_calendar_months: switch(config, "use_calendar_month_rate_limit")?,
        })
    }
}

/// The YAML files that the rules `file` names, as they are now. None of them is read.
pub(crate) fn files(config: &Config, file: &Path) -> Vec<PathBuf> {
    rules_path(config, file).ok().flatten().and_then(|rules| list(&rules).ok()).unwrap_or_default()
}

/// Gives `None` if the file has no `[envoy]`.
pub(crate) fn load_domains(
    config: &Config,
    file: &Path,
    warnings: &mut Vec<String>,
) -> Result<Option<Domains>, BoxError> {
    let Some(rules) = rules_path(config, file)? else { return Ok(None) };
    let files = config.gateway_setting("envoy.rules", |_| {
        list(&rules).map_err(|error| format!("cannot read {}: {error}", rules.display()))
    })?;
    let options = Options {
        merges_domains: switch(config, "merge_domain_config")?,
        has_calendar_months: switch(config, "use_calendar_month_rate_limit")?,
    };
    let mut domains = Domains::default();
    for path in files.unwrap_or_default() {
        file::read(&path, options, &mut domains, warnings)?;
    }
    if let Some(limit) = config.rules().limits().find(|limit| domains.has(limit.name())) {
        return Err(format!(
            "{}: limit {:?} has the name of one of Envoy's; rename it",
            file.display(),
            limit.name()
        )
        .into());
    }
    Ok(Some(domains))
}

fn rules_path(config: &Config, file: &Path) -> Result<Option<PathBuf>, BoxError> {
    Ok(config.gateway_setting("envoy.rules", |path| match path.trim() {
        "" => Err("it is empty; name a YAML file, or a folder of them"),
        path => Ok(file.parent().unwrap_or(Path::new("")).join(path)),
    })?)
}

fn switch(config: &Config, key: &str) -> Result<bool, BoxError> {
    Ok(config
        .gateway_setting(&format!("envoy.{key}"), |text| flag(text).ok_or("write true or false"))?
        .unwrap_or(false))
}

/// A file, or those in a folder. A ConfigMap's folder has its real files under names that start with dots.
fn list(rules: &Path) -> io::Result<Vec<PathBuf>> {
    if !rules.metadata()?.is_dir() {
        return Ok(vec![rules.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in rules.read_dir()? {
        let (name, path) =
            entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
        let is_other =
            name.starts_with('.') || [".toml", ".md", ".bak", "~"].iter().any(|end| name.ends_with(end));
        if !is_other && !path.is_dir() {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
