//! The keys of a `[[limit]]` that a seller uses: what a request costs, when to tell the customer, and how to refuse.

use http::StatusCode;

use super::{
    document::{Field, Table, header_name},
    reader::Reader,
};
use crate::{
    model::{Algorithm, ConfigError, Quota, words},
    rules::{CostSource, DenialResponse, PathCosts, Prices, Rule, content_type},
};

/// Each request is compared with every pattern that matches it, and each pattern with every other when the file loads.
const MAX_COSTS: usize = 1000;

pub(super) fn read(mut rule: Rule, table: &Table<'_>, reader: Reader) -> Result<Rule, ConfigError> {
    let quota = rule.limit().quota();
    if let Some(costs) = table.read("costs", costs)? {
        rule = rule.path_costs(costs);
    }
    let mut source = table.read("settle", |field| {
        field.check(reader.check_is_gateway("in an application, settle the handler's `Allowed`"))?;
        field.check(check_can_settle(quota))?;
        field.with(cost_source)
    })?;
    match (&mut source, table.read("prices", read_prices)?.zip(table.get("prices"))) {
        (Some(CostSource::Llm(prices)), Some((given, _))) => *prices = given,
        (_, Some((_, field))) => {
            return Err(field.error(r#"prices are for tokens; add settle = "llm", or remove them"#));
        }
        (_, None) => {}
    }
    if let Some(source) = source {
        rule = rule.settled_by(source);
    }
    if let Some(field) = table.get("notify_at") {
        field.check(reader.check_is_gateway("in an application, call `Rule::notify_at`"))?;
        if quota.is_concurrent() {
            return Err(field.error("requests in flight have no thresholds; remove it"));
        }
        rule = rule.notify_at(field.list(percentage)?);
    }
    Ok(rule)
}

fn costs(field: Field<'_>) -> Result<PathCosts, ConfigError> {
    let entries = field.entries()?;
    if entries.len() > MAX_COSTS {
        return Err(field.error(format!(
            "a limit has up to {MAX_COSTS} costs; join some paths with {{name}} or {{*rest}}"
        )));
    }
    let mut costs = PathCosts::default();
    for (pattern, cost) in entries {
        cost.check(costs.add(pattern.trim(), cost.number()?))?;
    }
    Ok(costs)
}

fn check_can_settle(quota: Quota) -> Result<(), ConfigError> {
    match quota.algorithm() {
        Algorithm::Concurrent => {
            Err(ConfigError::new("requests in flight have no cost to settle; remove it"))
        }
        Algorithm::LeakyBucket => {
            Err(ConfigError::new("a leaky bucket cannot give back what was not used; choose a token bucket"))
        }
        _ => Ok(()),
    }
}

fn cost_source(text: &str) -> Result<CostSource, ConfigError> {
    let (kind, place) = text.split_once(':').map_or((text, ""), |(kind, place)| (kind, place.trim()));
    let kinds = ["llm", "header", "json"].map(|kind| (kind, kind));
    match (words::choose("source of the cost", kind, &kinds)?, place) {
        ("llm", "") => Ok(CostSource::Llm(Prices { input: 1, cached: 1, output: 1 })),
        ("llm", _) => Err(ConfigError::new(r#"llm finds the provider by itself; write "llm""#)),
        ("header", "") => Err(ConfigError::new(r#"header needs a name; write one such as "header:x-cost""#)),
        ("header", name) => header_name(name).map(CostSource::Header),
        (_, path) => json_path(path).map(CostSource::Json),
    }
}

fn json_path(path: &str) -> Result<String, ConfigError> {
    let is_name = |name: &str| {
        let is_index = name.bytes().all(|byte| byte.is_ascii_digit());
        let has_syntax = name.contains(['[', ']', '*', '/', '"', '\\']) || name == "$" || name.trim() != name;
        !is_index && !has_syntax && name.len() < CostSource::MAX_NAME_LENGTH
    };
    if !path.split('.').all(is_name) || path.split('.').count() > CostSource::MAX_PATH_DEPTH {
        let fix = format!(
            r#"write up to {} names with dots between them and no index, such as "json:usage.total_tokens""#,
            CostSource::MAX_PATH_DEPTH
        );
        return Err(ConfigError::invalid("path", path, fix));
    }
    Ok(path.to_owned())
}

fn read_prices(field: Field<'_>) -> Result<Prices, ConfigError> {
    let table = field.table(&["input", "cached", "output"])?;
    let price = |key| Ok::<_, ConfigError>(table.read(key, Field::number)?.unwrap_or(1));
    Ok(Prices { input: price("input")?, cached: price("cached")?, output: price("output")? })
}

fn percentage(field: Field<'_>) -> Result<u32, ConfigError> {
    let percentage = field.number().ok().filter(|percentage| *percentage > 0);
    percentage.ok_or_else(|| field.error("write whole percentages from 1 up, such as [80, 100]"))
}

/// A limit's own `response`.
pub(super) fn response(field: Field<'_>) -> Result<DenialResponse, ConfigError> {
    let table = field.table(&["status", "content_type", "body"])?;
    let status = table.read("status", |status| {
        let code = status.number().ok().and_then(|code| StatusCode::from_u16(code).ok());
        let fix =
            "write a status from 400 to 499, such as 402; clients take any other for a success or an outage";
        code.filter(StatusCode::is_client_error).ok_or_else(|| status.error(fix))
    })?;
    let body = match (table.read("body", Field::text)?, table.get("content_type")) {
        (Some(body), Some(kind)) => Some((kind.with(content_type)?, body)),
        (Some(body), None) => Some((content_type("text/plain; charset=utf-8")?, body)),
        (None, Some(kind)) => return Err(kind.error("it is the type of `body`; add that, or remove this")),
        (None, None) => None,
    };
    Ok(DenialResponse { status: status.unwrap_or(StatusCode::TOO_MANY_REQUESTS), body })
}
