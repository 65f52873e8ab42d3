//! The sections that make up [`Rules`].

use super::{
    document::{Field, MAX_LIMITS, Table, header_name, too_many_limits},
    limit,
};
use crate::{
    extract::ClientIp,
    model::{ConfigError, Diagnostic, Place, quote},
    rules::{LinkError, Rules, RulesBuilder},
};

pub(super) struct Read {
    pub(super) rules: Rules,
    pub(super) diagnostics: Vec<Diagnostic>,
    /// The first setting that works only where the response is seen, with its file and line.
    pub(super) needs_response: Option<String>,
}

pub(super) fn read(top: &Table<'_>) -> Result<Read, ConfigError> {
    let client_ip = top.read("client_ip", client_ip)?.unwrap_or_default();
    let mut builder = Rules::builder().client_ip(client_ip.clone());
    if let Some(field) = top.get("response") {
        builder = response(builder, field)?;
    }
    if let Some(field) = top.get("exempt") {
        builder = exempt(builder, field)?;
    }

    let limits = top.get("limit").map(Field::items).unwrap_or_default();
    if let Some(excess) = limits.get(MAX_LIMITS) {
        return Err(excess.error(too_many_limits()));
    }
    let tables = limits.into_iter().map(|field| field.table(&limit::KEYS)).collect::<Result<Vec<_>, _>>()?;
    for (index, table) in tables.iter().enumerate() {
        let (route, rule) = limit::read(table, &client_ip)?;
        for diagnostic in limit::doubts(table, index, &rule) {
            builder.add_diagnostic(diagnostic);
        }
        builder = table.field.check(builder.route(route, rule).checked())?;
    }
    let rules = builder.link().map_err(|LinkError { rule, setting, error }| {
        tables[rule].get(setting).unwrap_or(tables[rule].field).error(error)
    })?;

    let mut diagnostics = rules.diagnostics();
    for Diagnostic { place, .. } in &mut diagnostics {
        *place = Place::Line(match *place {
            Place::Everything => top.field.location(),
            Place::Limit { index, key } => tables[index].location_of(key),
            Place::Section { name, key } => {
                top.get(name).and_then(|section| section.entry(key)).unwrap_or(top.field).location()
            }
            Place::Line(_) => continue,
        });
    }
    let needs_response =
        rules.outlines().zip(&tables).filter(|(rule, _)| !rule.is_off).find_map(|(rule, table)| {
            let (key, what) = match (rule.counting, rule.has_slots) {
                (Some(_), _) => ("count_statuses", "counts only some statuses"),
                (None, true) => ("rate", "counts requests in flight"),
                (None, false) => return None,
            };
            Some(format!("{}: limit {} {what}", table.location_of(key), quote(rule.limit.name())))
        });
    Ok(Read { rules, diagnostics, needs_response })
}

fn client_ip(field: Field<'_>) -> Result<ClientIp, ConfigError> {
    let table = field.table(&["trusted_proxies", "trusted_hops", "header", "ipv6_prefix"])?;
    let mut client_ip = match (table.read("trusted_proxies", Field::networks)?, table.get("trusted_hops")) {
        (Some(_), Some(hops)) => return Err(hops.error("give only one of trusted_proxies and trusted_hops")),
        (None, Some(hops)) => hops.check(ClientIp::behind_hops(hops.number()?))?,
        (proxies, None) => ClientIp::trusting(proxies.unwrap_or_default()),
    };
    if let Some(header) = table.read("header", |field| field.with(header_name))? {
        client_ip = client_ip.header(header);
    }
    match table.get("ipv6_prefix") {
        Some(field) => field.check(client_ip.ipv6_prefix(field.number()?)),
        None => Ok(client_ip),
    }
}

fn response(mut builder: RulesBuilder, field: Field<'_>) -> Result<RulesBuilder, ConfigError> {
    let table = field.table(&["headers", "cors_origins", "content_type", "body"])?;
    if let Some(headers) = table.get("headers") {
        builder = headers.check(builder.headers(headers.list(Field::parsed)?).checked())?;
    }
    for origin in table.get("cors_origins").map(Field::items).unwrap_or_default() {
        builder = origin.with(|text| builder.cors_origins(text.split(',')).checked())?;
    }
    match (table.read("body", Field::text)?, table.get("content_type")) {
        (Some(body), Some(kind)) => kind.with(|kind| builder.denial_body(kind, body).checked()),
        (Some(body), None) => Ok(builder.denial_body("text/plain; charset=utf-8", body)),
        (None, Some(kind)) => Err(kind.error("it is the type of `body`; add that, or remove this")),
        (None, None) => Ok(builder),
    }
}

fn exempt(mut builder: RulesBuilder, field: Field<'_>) -> Result<RulesBuilder, ConfigError> {
    let table = field.table(&["paths", "ips", "extensions", "preflights"])?;
    for extension in table.get("extensions").map(Field::items).unwrap_or_default() {
        builder = extension.with(|text| builder.exempt_extensions([text]).checked())?;
    }
    for path in table.get("paths").map(Field::items).unwrap_or_default() {
        builder = path.with(|text| builder.exempt_paths([text.trim()]).checked())?;
    }
    if let Some(networks) = table.read("ips", Field::networks)? {
        builder = builder.exempt_ips(networks.iter().map(ToString::to_string));
    }
    if table.read("preflights", Field::flag)? == Some(true) {
        builder = builder.exempt_preflights();
    }
    Ok(builder)
}
