//! One `[[limit]]`.

use std::{collections::HashSet, ops::RangeInclusive};

use http::{Method, StatusCode};

use super::{
    billing,
    document::{self, Field, Table, header_name},
    reader::Reader,
};
use crate::{
    extract::{ClientIp, KeyBy},
    model::{
        Algorithm, ConfigError, Key, Limit, Quota, Rate, Scope, Shape, charge::NEEDS_A_POOL, quota, quote,
        words,
    },
    rules::{Condition, Glob, MissingKey, Pattern, Route, Rule},
};

pub(super) const KEYS: [&str; 30] = [
    "name",
    "rate",
    "algorithm",
    "burst",
    "calendar",
    "slot_timeout",
    "key",
    "missing_key",
    "fair_by",
    "weights",
    "overrides",
    "cost",
    "costs",
    "settle",
    "prices",
    "notify_at",
    "response",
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

pub(super) fn read(
    table: &Table<'_>,
    client_ip: &ClientIp,
    credentials: &[KeyBy],
    reader: Reader,
) -> Result<(Route, Rule), ConfigError> {
    let field = table.require("rate", r#""100/min""#)?;
    let mut rate: Rate = field.parsed()?;
    if let Some(table) = table.get("calendar") {
        let text = field.with(|text| Ok(text.to_lowercase()))?;
        let is_twice = |(word, key): &(&str, &str)| {
            text.split_whitespace().any(|its| its == *word) && table.entry(key).is_some()
        };
        let named = calendar(table, rate.plain)?;
        if let Some((word, key)) = [("in", "zone"), ("starts", "starts"), ("at", "at")]
            .into_iter()
            .find(is_twice)
            .filter(|_| named != rate.plain)
        {
            return Err(
                field.error(format!("it says `{word}`, and `calendar` has `{key}`; keep one of the two"))
            );
        }
        rate.plain = named;
    }
    let shape = shape(table, rate.shape)?;
    let quota =
        table.get("burst").or(table.get("algorithm")).unwrap_or(field).check(shape.apply(rate.plain))?;
    let mut rule = Rule::from(limit(table, field.check(rate.amounts.apply(quota))?, reader)?);
    let checked_key = |field: Field<'_>| {
        let key = key(field)?;
        if key.has_plan_ids() {
            field.check(reader.check_is_gateway("in an application, call `KeyBy::from_async_fn`"))?;
            if credentials.is_empty() {
                return Err(field.error("it needs a service to ask; add [lookup], with its `url`"));
            }
        }
        Ok(key)
    };
    if let Some(key) = table.read("key", checked_key)? {
        rule = rule.key(key);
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
    if let Some(statuses) = table.read("count_statuses", read_statuses)? {
        rule = rule.count_statuses(statuses);
    }
    let route = read_route(table)?;
    let tenant = table.read("fair_by", checked_key)?;
    if let Some(field) = table.get("weights") {
        let by_tenant = rule.clone().key(
            tenant
                .clone()
                .ok_or_else(|| field.error("weights are for a fair limit; add `fair_by`, or remove them"))?,
        );
        for (tenant, weight) in by_key(&by_tenant, &route, field, client_ip)? {
            rule = rule.weight_for(tenant, weight.number()?);
        }
    }
    if let Some(tenant) = tenant {
        rule = rule.fair_by(tenant);
    }
    // A caller without a credential has no plan, and must not be served for nothing.
    let by_default = rule.uses_lookup().then_some(MissingKey::Reject);
    if let Some(missing_key) = table.read("missing_key", Field::parsed)?.or(by_default) {
        rule = rule.missing_key(missing_key);
    }
    rule = billing::read(rule, table, reader)?.taking_plans(credentials);
    if let Some(field) = table.get("overrides") {
        for (key, rate) in by_key(&rule, &route, field, client_ip)? {
            let quota = rate.check(rate.parsed::<Rate>()?.overriding(rule.limit().quota(), shape))?;
            rule = rule.quota_for(key, quota);
        }
    }
    Ok((route, rule))
}

#[cfg(feature = "calendar")]
fn calendar(field: Field<'_>, quota: Quota) -> Result<Quota, ConfigError> {
    let table = field.table(&["zone", "starts", "at"])?;
    let quota = match table.get("zone") {
        Some(zone) => zone.with(|name| quota.in_zone(name))?,
        None => field.check(quota.with_calendar(Ok))?,
    };
    let quota = table.get("at").map_or(Ok(quota), |at| at.with(|time| quota.starting_at(time)))?;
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
    let algorithm = table.read("algorithm", Field::parsed)?;
    let burst = table.read("burst", Field::number)?;
    let differs = algorithm.zip(in_rate.algorithm).is_some_and(|(one, other)| one != other)
        || burst.zip(in_rate.burst).is_some_and(|(one, other)| one != other);
    if let Some(rate) = table.get("rate").filter(|_| differs) {
        return Err(
            rate.error("it names another algorithm or burst than the limit's own keys do; remove one")
        );
    }
    let is_fair = table.get("fair_by").is_some();
    if let Some(field) =
        table.get("fair_by").filter(|_| algorithm.or(in_rate.algorithm) == Some(Algorithm::SlidingWindow))
    {
        return Err(field.error(format!("tenants cannot share a window fairly; {NEEDS_A_POOL}")));
    }
    // The `burst` key alone does not choose an algorithm, so that it is not added to a window by mistake.
    let by_default = (burst.is_some() && in_rate.burst.is_none() && !is_fair).then(Algorithm::default);
    Ok(Shape { algorithm: algorithm.or(in_rate.algorithm).or(by_default), burst: burst.or(in_rate.burst) })
}

fn limit(table: &Table<'_>, quota: Quota, reader: Reader) -> Result<Limit, ConfigError> {
    let mut limit = Limit::new(table.name("name", r#""api""#)?, quota);
    if let Some(policy) = table.read("on_failure", Field::parsed)? {
        limit = limit.on_failure(policy);
    }
    if let Some(field) = table.get("block_for") {
        limit = field.with(|text| limit.block_for(quota::duration(text)?))?;
    }
    // Where nothing is settled, a key can be in debt only because its quota was higher before, such as under an override that
    // was removed with a restart. That is no fault of the key's.
    let is_never_settled = reader == Reader::Gateway && table.get("settle").is_none();
    let by_default = (is_never_settled && quota.keeps_debt()).then_some(0);
    if let Some(units) = table.read("max_debt", Field::number)?.or(by_default) {
        limit = limit.max_debt(units);
    }
    if let Some(field) = table.get("slot_timeout") {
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

/// `lookup.key`: the places where a request can have its credential.
pub(super) fn credentials(field: Field<'_>) -> Result<Vec<KeyBy>, ConfigError> {
    const FIX: &str = r#"write where clients send their key, such as "bearer" or "header:x-api-key""#;
    let credential = |text: &str| match key_part(text)? {
        key if key.is_credential() => key.check().map(|()| key),
        _ => Err(ConfigError::invalid("credential", text, FIX)),
    };
    let credentials = field.list(|item| item.with(credential))?;
    if credentials.is_empty() {
        Err(field.error(format!("the list is empty; {FIX}")))
    } else {
        Ok(credentials)
    }
}

fn key(field: Field<'_>) -> Result<KeyBy, ConfigError> {
    let parts = field.list(|item| item.with(key_part))?;
    if parts.is_empty() {
        return Err(field.error(r#"the list is empty; write "ip", or "global" for one budget"#));
    }
    let key = KeyBy::tuple(parts);
    field.check(key.check()).map(|()| key)
}

fn key_part(text: &str) -> Result<KeyBy, ConfigError> {
    let (kind, name) = text.split_once(':').map_or((text, ""), |(kind, name)| (kind, name.trim()));
    let kinds = [
        "ip",
        "global",
        "route",
        "bearer",
        "header",
        "query",
        "cookie",
        "host",
        "id",
        "path",
        "path-secret",
        "lookup",
    ]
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
        ("path-secret", name) => KeyBy::path_secret(name),
        ("lookup", name) => KeyBy::plan_id(name),
        ("query", name) => KeyBy::query(name),
        ("cookie", name) => KeyBy::cookie(name),
        (kind, _) => return Err(ConfigError::new(format!("{kind} takes no name; write {}", quote(kind)))),
    })
}

/// The entries of a table such as `overrides`, each with the key of the `rule` that it is for.
fn by_key<'a>(
    rule: &Rule,
    route: &Route,
    field: Field<'a>,
    client_ip: &ClientIp,
) -> Result<Vec<(Key, Field<'a>)>, ConfigError> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    let paths = route.path_set();
    for (written, entry) in field.entries()? {
        let text = entry.check(document::expand(written))?;
        let values: Vec<&str> =
            if rule.has_tuple_key() { text.split(',').map(str::trim).collect() } else { vec![text.trim()] };
        if values.contains(&"") {
            return Err(entry.error("a key is empty; is its variable?"));
        }
        // A variable is the way to give a key whose own text looks like one of these.
        if let Some(looks) =
            values.iter().find_map(|value| client_ip.doubt(value)).filter(|_| text == written)
        {
            return Err(entry.error(format!(
                "an entry looks like {looks}, but is for one key's plain value; list each key, or give them a limit \
                 with `when` and `replaces`"
            )));
        }
        // An address can be read as a header's value or as the client at it. The second is taken, as
        // otherwise anybody could claim the entry by sending that text.
        let keys = entry.check(rule.read_keys(&paths, &values, client_ip))?;
        if let Some(key) = keys.into_iter().next_back() {
            if !seen.insert(key.clone()) {
                return Err(entry.error("two entries stand for the same key; remove one"));
            }
            found.push((key, entry));
        }
    }
    Ok(found)
}

fn read_route(table: &Table<'_>) -> Result<Route, ConfigError> {
    let trimmed = |field: Field<'_>| field.with(|text| Ok(text.trim().to_owned()));
    let pattern =
        |field: Field<'_>| field.with(|text| Pattern::parse(text.trim()).map(|_| text.trim().to_owned()));
    let mut route = table.read("paths", |field| field.list(pattern))?.map_or_else(Route::any, Route::paths);
    if let Some(methods) = table.read("methods", |field| field.list(|item| item.with(method)))? {
        route = route.methods(methods);
    }
    if let Some(field) = table.get("hosts") {
        route = field.check(route.hosts(field.list(Field::text)?).checked())?;
    }
    if let Some(field) = table.get("when") {
        route = conditions(route, field)?;
    }
    if let Some(names) = table.read("replaces", |field| field.list(trimmed))? {
        route = route.replaces(names);
    }
    Ok(route)
}

/// Any method will do, except what is one slip away from a common one.
fn method(text: &str) -> Result<Method, ConfigError> {
    const COMMON: [&str; 9] =
        ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];
    let name = text.trim().to_ascii_uppercase();
    let slip = |common: &&str| name.len() < 16 && strsim::damerau_levenshtein(&name, common) == 1;
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-')
        && !["ANY", "ALL", "READ", "WRITE"].contains(&&*name);
    match name.parse() {
        Ok(method) if is_word && !COMMON.iter().any(slip) => Ok(method),
        _ => Err(words::unknown("method", text, COMMON.into_iter())),
    }
}

fn conditions(mut route: Route, field: Field<'_>) -> Result<Route, ConfigError> {
    let table = field.table(&["headers", "query", "ips"])?;
    let glob = |name: &str, value: Field<'_>, clean: fn(&str) -> &str| -> Result<Glob, ConfigError> {
        Ok(value.with(|text| Glob::new(name, clean(text)))?.written(value.raw_text()?))
    };
    for (name, value) in table.read("headers", Field::entries)?.unwrap_or_default() {
        let name = value.check(document::parse_expanded(name, header_name))?;
        let glob = glob(name.as_str(), value, str::trim)?;
        route = route.when(Ok(Condition::Header(name, glob)));
    }
    for (name, value) in table.read("query", Field::entries)?.unwrap_or_default() {
        let name = value.check(document::expand(name))?;
        let glob = glob(&name, value, |text| text)?;
        route = route.when(Ok(Condition::Query(name, glob)));
    }
    if let Some(networks) = table.read("ips", Field::networks)? {
        route = route.when(Ok(Condition::Clients(networks)));
    }
    field.check(route.checked())
}

fn read_statuses(field: Field<'_>) -> Result<Vec<StatusCode>, ConfigError> {
    let items = field.list(item)?;
    let listed = |code: &u16, wanted: bool| {
        items.iter().any(|(is_exception, codes)| *is_exception == wanted && codes.contains(code))
    };
    // Exceptions alone are exceptions from all.
    let has_only_exceptions = !items.is_empty() && items.iter().all(|(is_exception, _)| *is_exception);
    let codes =
        (100..1000).filter(|code| (has_only_exceptions || listed(code, false)) && !listed(code, true));
    let statuses = Vec::from_iter(codes.filter_map(|code| StatusCode::from_u16(code).ok()));
    if statuses.is_empty() {
        return Err(field.error("the list is empty or leaves no status, so nothing would count; leave it out to count every status"));
    }
    Ok(statuses)
}

/// Whether the item is an exception, and its codes.
fn item(field: Field<'_>) -> Result<(bool, RangeInclusive<u16>), ConfigError> {
    let text = match field.raw_text() {
        Ok(_) => field.text()?.trim().to_ascii_lowercase(),
        Err(_) => field.number::<u16>().unwrap_or(0).to_string(),
    };
    let code = text.strip_prefix('!').unwrap_or(&text).trim();
    let codes = match code.strip_suffix("xx") {
        Some(class) => class.parse::<u8>().map(|class| u16::from(class) * 100..=u16::from(class) * 100 + 99),
        None => code.parse().map(|code| code..=code),
    };
    let codes = codes.ok().filter(|codes| (100..600).contains(codes.start()));
    let fix = r#"write statuses from 100 to 599, such as 401, a class such as "2xx", or an exception such as "!304""#;
    Ok((text.starts_with('!'), codes.ok_or_else(|| field.error(fix))?))
}
