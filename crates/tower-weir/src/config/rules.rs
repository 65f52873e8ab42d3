//! The sections that make up [`Rules`].

use std::time::Duration;

use super::{
    billing,
    document::{Field, Table, header_name},
    limit,
    reader::Reader,
    size::{MAX_LIMITS, too_many_limits},
};
use crate::{
    extract::{ClientIp, KeyBy},
    model::{ConfigError, Diagnostic, Place, quote},
    rules::{Mistake, Rules, RulesBuilder},
};

/// What a limit needs, that not every frontend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It counts only some statuses.
    Status,
    /// It is settled at the cost that the response gives.
    Cost,
    /// It counts requests in flight.
    End,
    /// It is keyed by the route, and has no paths of its own.
    Router,
    /// It can hold a request back for so long.
    Time(Duration),
}

pub(super) struct Read {
    pub(super) rules: Rules,
    pub(super) diagnostics: Vec<Diagnostic>,
    pub(super) needs: Vec<(Need, String)>,
}

pub(super) fn read(top: &Table<'_>, reader: Reader) -> Result<Read, ConfigError> {
    // The gateway's commands also serve the file of an application, which has no frontend.
    let has_frontend = top.get("upstream").or(top.get("forward_auth")).is_some();
    let reader = if reader == Reader::Gateway && !has_frontend { Reader::Command } else { reader };
    let client_ip = top.read("client_ip", client_ip)?.unwrap_or_default();
    let credentials = match top.get("lookup") {
        Some(lookup) => lookup.entry("key").map_or_else(|| Ok(vec![KeyBy::bearer()]), limit::credentials)?,
        None => Vec::new(),
    };
    let mut builder = Rules::builder().client_ip(client_ip.clone()).plan_credentials(credentials.clone());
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
    for table in &tables {
        let (route, rule) = limit::read(table, &client_ip, &credentials, reader)?;
        if let Some(response) = table.read("response", billing::response)? {
            builder = builder.denial_response(rule.limit().name(), response);
        }
        builder = table.field.check(builder.route(route, rule).checked())?;
    }
    let rules = builder.link().map_err(|Mistake { rule, setting, error }| {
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
    let mut needs = Vec::new();
    for (rule, table) in rules.outlines().zip(&tables).filter(|(rule, _)| !rule.is_off) {
        let time = rule.max_wait + rule.delay;
        let all = [
            (rule.counting.is_some(), Need::Status, "count_statuses"),
            (rule.cost_source.is_some(), Need::Cost, "settle"),
            (rule.has_slots, Need::End, "rate"),
            (rule.needs_router, Need::Router, "key"),
            (!time.is_zero(), Need::Time(time), if rule.max_wait.is_zero() { "rate" } else { "max_wait" }),
        ];
        for (_, need, key) in all.into_iter().filter(|(has_it, ..)| *has_it) {
            needs.push((need, format!("{}: limit {}", table.location_of(key), quote(rule.limit.name()))));
        }
    }
    Ok(Read { rules, diagnostics, needs })
}

fn client_ip(field: Field<'_>) -> Result<ClientIp, ConfigError> {
    let table = field.table(&["trusted_proxies", "trusted_hops", "header", "ipv4_prefix", "ipv6_prefix"])?;
    let mut client_ip = match (table.read("trusted_proxies", Field::networks)?, table.get("trusted_hops")) {
        (Some(_), Some(hops)) => return Err(hops.error("give only one of trusted_proxies and trusted_hops")),
        (None, Some(hops)) => hops.check(ClientIp::behind_hops(hops.number()?))?,
        (proxies, None) => proxies.map(ClientIp::trusting).unwrap_or_default(),
    };
    if let Some(field) = table.get("header") {
        client_ip = client_ip.header(field.with(header_name)?);
        field.check(client_ip.check())?;
    }
    if let Some(field) = table.get("ipv4_prefix") {
        client_ip = field.check(client_ip.ipv4_prefix(field.number()?))?;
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
        builder = builder.exempt_ips(networks.iter().map(|network| network.to_string()));
    }
    if table.read("preflights", Field::flag)? == Some(true) {
        builder = builder.exempt_preflights();
    }
    Ok(builder)
}
