//! `[envoy]`, and the files that it names.

use std::{
    io,
    path::{Path, PathBuf},
};

use tower_weir::{BoxError, ConfigError, Diagnostic, Key, Level, config::Config, internal};

use super::{
    domains::Domains,
    environment::{self, SWITCHES},
    fields::flag,
    file::{self, Options},
    yaml,
};

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) domains: Domains,
    pub(super) is_shadow: bool,
    pub(super) is_quota: bool,
    pub(super) sends_metadata: bool,
    pub(super) has_calendar_months: bool,
}

impl Settings {
    /// `file` is the rules file, which paths are relative to.
    pub(crate) fn read(
        config: &Config,
        file: &Path,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Self, BoxError> {
        let Some(domains) = load_domains(config, file, diagnostics)? else { return Ok(Self::default()) };
        environment::review(config, diagnostics);
        if domains.paths.is_empty() {
            let text = "[envoy]: its files have no limit, so only a descriptor's own limits apply";
            diagnostics.push(internal::diagnostic(Level::Warning, None, text));
        }
        Ok(Self {
            domains,
            is_shadow: switch(config, "shadow_mode")?,
            is_quota: switch(config, "quota_mode")?,
            sends_metadata: switch(config, "response_dynamic_metadata")?,
            has_calendar_months: switch(config, "use_calendar_month_rate_limit")?,
        })
    }
    /// Whether `key` is never denied under the limit of this `name`.
    pub(crate) fn is_in_shadow(&self, name: &str, key: &Key) -> bool {
        self.is_shadow || self.domains.rule_of(name, key).is_some_and(|rule| rule.is_shadow)
    }
}

pub(crate) fn check_keys(config: &Config) -> Result<(), ConfigError> {
    let required = [("listen", "127.0.0.1:8081"), ("rules", "ratelimit")];
    internal::check_section(
        config,
        "envoy",
        &[&required.map(|(key, _)| key)[..], &SWITCHES].concat(),
        &required,
    )
}

/// The YAML files that the rules `file` names, as they are now. None of them is read.
pub(crate) fn files(config: &Config, file: &Path) -> Vec<PathBuf> {
    rules_path(config, file).ok().flatten().and_then(|rules| list(&rules).ok()).unwrap_or_default()
}

/// Gives `None` if the file has no `[envoy]`.
fn load_domains(
    config: &Config,
    file: &Path,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Option<Domains>, BoxError> {
    check_keys(config)?;
    let Some(rules) = rules_path(config, file)? else { return Ok(None) };
    let files = internal::setting(config, "envoy.rules", |_| {
        list(&rules).map_err(|error| format!("cannot read {}: {error}", rules.display()))
    })?;
    let options = Options {
        merges_domains: switch(config, "merge_domain_config")?,
        has_calendar_months: switch(config, "use_calendar_month_rate_limit")?,
    };
    let mut domains = Domains::default();
    for path in files.unwrap_or_default() {
        file::read(
            &path.display().to_string(),
            &yaml::read_text(&path)?,
            options,
            &mut domains,
            diagnostics,
        )?;
    }
    if let Some(limit) = internal::limits(&config.rules()).find(|limit| domains.has(limit.name())) {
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
    Ok(internal::setting(config, "envoy.rules", |path| match path.trim() {
        "" => Err("it is empty; name a YAML file, or a folder of them"),
        path => Ok(file.parent().unwrap_or(Path::new("")).join(path)),
    })?)
}

fn switch(config: &Config, key: &str) -> Result<bool, BoxError> {
    Ok(internal::setting(config, &format!("envoy.{key}"), |text| flag(text).ok_or("write true or false"))?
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
