//! The keys of a `[[limit]]` that say which requests it is for.

use http::Method;

use super::{
    document::{Field, Table, header_name},
    expand,
};
use crate::{
    model::{ConfigError, words},
    rules::{Condition, Glob, Pattern, Route},
};

pub(super) fn read(table: &Table<'_>) -> Result<Route, ConfigError> {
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
        let name = value.check(expand::parse(name, header_name))?;
        let glob = glob(name.as_str(), value, str::trim)?;
        route = route.when(Ok(Condition::Header(name, glob)));
    }
    for (name, value) in table.read("query", Field::entries)?.unwrap_or_default() {
        let name = value.check(expand::expand(name))?;
        let glob = glob(&name, value, |text| text)?;
        route = route.when(Ok(Condition::Query(name, glob)));
    }
    if let Some(networks) = table.read("ips", Field::networks)? {
        route = route.when(Ok(Condition::Clients(networks)));
    }
    field.check(route.checked())
}
