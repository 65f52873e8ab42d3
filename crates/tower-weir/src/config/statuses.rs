//! `count_statuses`: numbers, classes such as `"2xx"`, and exceptions such as `"!304"`.

use std::ops::RangeInclusive;

use http::StatusCode;

use super::document::Field;
use crate::model::ConfigError;

pub(super) fn read(field: Field<'_>) -> Result<Vec<StatusCode>, ConfigError> {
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
