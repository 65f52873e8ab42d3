//! The sections that make up [`Rules`].

use super::{
    document::{Field, MAX_LIMITS, Table, header_name, too_many_limits},
    limit,
};
use crate::{
    error::ConfigError,
    extract::{ClientIp, parse_networks},
    rules::{LinkError, Rules, RulesBuilder},
};

pub(super) fn read(top: &Table<'_>) -> Result<Rules, ConfigError> {
    let client_ip = top.read("client_ip", client_ip)?.unwrap_or_default();
    let mut builder = Rules::builder().client_ip(client_ip.clone());
    if let Some(response) = top.read("response", |field| field.table(&["headers"]))?
        && let Some(headers) = response.get("headers")
    {
        builder = headers.check(builder.headers(headers.list(Field::parsed)?).checked())?;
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
        let (route, rule) = limit::read(table, &client_ip)?;
        builder = table.field.check(builder.route(route, rule).checked())?;
    }
    builder.link().map_err(|LinkError { rule, setting, error }| {
        tables[rule].get(setting).unwrap_or(tables[rule].field).error(error)
    })
}

fn client_ip(field: Field<'_>) -> Result<ClientIp, ConfigError> {
    let table = field.table(&["trusted_proxies", "header", "ipv6_prefix"])?;
    let proxies =
        table.read("trusted_proxies", |field| field.list(|item| item.with(|text| parse_networks([text]))))?;
    let mut client_ip = ClientIp::trusting(proxies.unwrap_or_default().concat());
    if let Some(header) = table.read("header", |field| field.with(header_name))? {
        client_ip = client_ip.header(header);
    }
    match table.get("ipv6_prefix") {
        Some(field) => field.check(client_ip.ipv6_prefix(field.number()?)),
        None => Ok(client_ip),
    }
}

fn exempt(mut builder: RulesBuilder, field: Field<'_>) -> Result<RulesBuilder, ConfigError> {
    let table = field.table(&["paths", "ips", "preflights"])?;
    for path in table.get("paths").map(Field::items).unwrap_or_default() {
        builder = path.with(|text| builder.exempt_paths([text.trim()]).checked())?;
    }
    for network in table.get("ips").map(Field::items).unwrap_or_default() {
        builder = network.with(|text| builder.exempt_ips([text]).checked())?;
    }
    if table.read("preflights", Field::flag)? == Some(true) {
        builder = builder.exempt_preflights();
    }
    Ok(builder)
}
