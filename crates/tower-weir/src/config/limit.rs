//! One `[[limit]]`.

use std::collections::HashSet;

use ipnet::IpNet;

use super::{
    document::{Field, Table, header_name},
    route, statuses,
};
use crate::{
    extract::{ClientIp, KeyBy},
    model::{
        Algorithm, ConfigError, Diagnostic, Limit, Place, Quota, Rate, Scope, Shape, quota, quote, words,
    },
    rules::{Route, Rule},
};

pub(super) const KEYS: [&str; 23] = [
    "name",
    "rate",
    "algorithm",
    "burst",
    "calendar",
    "slot_timeout",
    "key",
    "missing_key",
    "overrides",
    "cost",
    "paths",
    "methods",
    "hosts",
    "when",
    "replaces",
    "count_statuses",
    "block_for",
    "max_debt",
    "max_wait",
    "on_failure",
    "mode",
    "scope",
    "lease",
];

pub(super) fn read(table: &Table<'_>, client_ip: &ClientIp) -> Result<(Route, Rule), ConfigError> {
    let field = table.require("rate", r#""100/min""#)?;
    let mut rate: Rate = field.parsed()?;
    if let Some(field) = table.get("calendar") {
        rate.plain = calendar(field, rate.plain)?;
    }
    let shape = shape(table, rate.shape)?;
    let quota =
        table.get("burst").or(table.get("algorithm")).unwrap_or(field).check(shape.apply(rate.plain))?;
    let mut rule = Rule::from(limit(table, quota)?);
    if let Some(key) = table.read("key", key)? {
        rule = rule.key(key);
    }
    if let Some(missing_key) = table.read("missing_key", Field::parsed)? {
        rule = rule.missing_key(missing_key);
    }
    if let Some(mode) = table.read("mode", Field::parsed)? {
        rule = rule.mode(mode);
    }
    if let Some(cost) = table.read("cost", Field::number)? {
        rule = rule.cost(cost);
    }
    if let Some(time) = table.read("max_wait", |field| field.with(quota::duration))? {
        rule = rule.max_wait(time);
    }
    if let Some(statuses) = table.read("count_statuses", statuses::read)? {
        rule = rule.count_statuses(statuses);
    }
    if let Some(field) = table.get("overrides") {
        rule = overrides(rule, field, shape, client_ip)?;
    }
    Ok((route::read(table)?, rule))
}

/// Warnings about text that was accepted and may have been meant otherwise.
pub(super) fn doubts(table: &Table<'_>, index: usize, rule: &Rule) -> Vec<Diagnostic> {
    let overrides = table.get("overrides").and_then(|field| field.entries().ok()).unwrap_or_default();
    let own_times = ["rate", "block_for"].into_iter().filter_map(|key| Some((key, table.get(key)?)));
    let mut doubts = Vec::new();
    for (key, field) in own_times.chain(overrides.iter().map(|(_, rate)| ("overrides", *rate))) {
        let text = field.text().unwrap_or_default();
        if text.split(|c: char| !c.is_alphabetic()).any(|word| word == "M") {
            doubts.push((
                key,
                r#"`M` is read as minutes, not months; write "min" for minutes, or "month" in a rate"#,
            ));
        }
    }
    if overrides.iter().any(|(key, _)| key.trim().parse::<IpNet>().is_ok()) {
        let text = "an override looks like a network, but is taken for the text of a key; an override is for one key or \
                    one address, so list the addresses, or exempt the network in [exempt] ips";
        doubts.push(("overrides", text));
    }
    doubts
        .into_iter()
        .map(|(key, text)| {
            Diagnostic::warning(
                Place::Limit { index, key },
                format!("limit {}: {text}", quote(rule.limit().name())),
            )
        })
        .collect()
}

#[cfg(feature = "calendar")]
fn calendar(field: Field<'_>, quota: Quota) -> Result<Quota, ConfigError> {
    let table = field.table(&["zone", "starts"])?;
    let quota = match table.get("zone") {
        Some(zone) => zone.with(|name| quota.in_zone(name))?,
        None => field.check(quota.with_calendar(Ok))?,
    };
    let Some(starts) = table.get("starts") else { return Ok(quota) };
    match starts.raw_text() {
        Ok(_) => starts.with(|day| quota.starting_on(day)),
        Err(_) => starts.check(quota.starting_on(starts.number::<u64>()?)),
    }
}

#[cfg(not(feature = "calendar"))]
fn calendar(field: Field<'_>, _: Quota) -> Result<Quota, ConfigError> {
    Err(field.error(quota::NEEDS_CALENDAR))
}

/// The limit's algorithm and burst, from their own keys or from the end of its rate.
fn shape(table: &Table<'_>, in_rate: Shape) -> Result<Shape, ConfigError> {
    let (algorithm, burst) = (table.read("algorithm", Field::parsed)?, table.read("burst", Field::number)?);
    let differs = algorithm.zip(in_rate.algorithm).is_some_and(|(one, other)| one != other)
        || burst.zip(in_rate.burst).is_some_and(|(one, other)| one != other);
    if let Some(rate) = table.get("rate").filter(|_| differs) {
        return Err(
            rate.error("it names another algorithm or burst than the limit's own keys do; remove one")
        );
    }
    // The `burst` key alone does not choose an algorithm, so that it is not added to a window by mistake.
    let by_default = (burst.is_some() && in_rate.burst.is_none()).then(Algorithm::default);
    Ok(Shape { algorithm: algorithm.or(in_rate.algorithm).or(by_default), burst: burst.or(in_rate.burst) })
}

fn limit(table: &Table<'_>, quota: Quota) -> Result<Limit, ConfigError> {
    let mut limit = Limit::new(table.name("name", r#""api""#)?, quota);
    if let Some(policy) = table.read("on_failure", Field::parsed)? {
        limit = limit.on_failure(policy);
    }
    if let Some(field) = table.get("block_for") {
        limit = field.with(|text| limit.block_for(quota::duration(text)?))?;
    }
    if let Some(field) = table.get("max_debt") {
        if quota.is_concurrent() {
            return Err(field.error("requests in flight have no debt; remove it"));
        }
        limit = limit.max_debt(field.number()?);
    }
    if let Some(field) = table.get("slot_timeout") {
        if !quota.is_concurrent() && !quota.is_unlimited() {
            return Err(field
                .error(r#"it is only for requests in flight; remove it, or write rate = "3 concurrent""#));
        }
        limit = field.with(|text| limit.slot_timeout(quota::duration(text)?))?;
    }
    let scopes = [("shared", Scope::Shared), ("instance", Scope::Instance)];
    if table.read("scope", |field| field.with(|text| words::choose("scope", text, &scopes)))?
        == Some(Scope::Instance)
    {
        limit = limit.per_instance();
    }
    match table.get("lease") {
        Some(field) if field.flag()? => field.check(limit.leased()),
        _ => Ok(limit),
    }
}

fn key(field: Field<'_>) -> Result<KeyBy, ConfigError> {
    let parts = field.list(|item| item.with(key_part))?;
    if parts.is_empty() {
        return Err(field.error(r#"the list is empty; write "ip", or "global" for one budget"#));
    }
    Ok(KeyBy::tuple(parts))
}

fn key_part(text: &str) -> Result<KeyBy, ConfigError> {
    let (kind, name) = text.split_once(':').map_or((text, ""), |(kind, name)| (kind, name.trim()));
    let kinds = ["ip", "global", "route", "bearer", "header", "query", "cookie", "host", "id", "path"]
        .map(|kind| (kind, kind));
    Ok(match (words::choose("key", kind, &kinds)?, name) {
        ("ip", "") => KeyBy::ip(),
        ("global", "") => KeyBy::global(),
        ("route", "") => KeyBy::route(),
        ("host", "") => KeyBy::host(),
        ("bearer", "") => KeyBy::bearer(),
        (kind, "") => return Err(ConfigError::new(format!("{kind} needs a name; write \"{kind}:NAME\""))),
        ("header", name) => KeyBy::header(header_name(name)?),
        ("id", name) => KeyBy::header_id(header_name(name)?),
        ("path", name) => KeyBy::path_parameter(name),
        ("query", name) => KeyBy::query(name),
        ("cookie", name) => KeyBy::cookie(name),
        (kind, _) => return Err(ConfigError::new(format!("{kind} takes no name; write {}", quote(kind)))),
    })
}

fn overrides(
    mut rule: Rule,
    field: Field<'_>,
    shape: Shape,
    client_ip: &ClientIp,
) -> Result<Rule, ConfigError> {
    let mut seen = HashSet::new();
    for (text, rate) in field.entries()? {
        let quota = rate.check(rate.parsed::<Rate>()?.overriding(rule.limit().quota(), shape))?;
        let values: Vec<&str> =
            if rule.has_tuple_key() { text.split(',').map(str::trim).collect() } else { vec![text.trim()] };
        if values.contains(&"") {
            return Err(rate.error("a key is empty; is its variable?"));
        }
        // An address can be read as a header's value or as the client at it. The second is taken, as
        // otherwise anybody could claim the override by sending that text.
        let keys = rate.check(rule.read_keys(&values, client_ip))?;
        if let Some(key) = keys.into_iter().next_back() {
            if !seen.insert(key.clone()) {
                return Err(rate.error("two entries stand for the same key; remove one"));
            }
            rule = rule.quota_for(key, quota);
        }
    }
    Ok(rule)
}
