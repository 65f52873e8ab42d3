use std::time::SystemTime;

use serde_json::json;
use tower_weir::{BoxError, Report, StoreErrorKind, Usage, internal};

use super::note::note;
use crate::{
    cli::Counter,
    operator::{
        Catalog, Target,
        target::{heading, in_words, is_idle, out_of_reach},
    },
};

/// The reports on the current billing period and on the one before. One that cannot be exact has the reason in its place.
type Periods = [Result<Report, String>; 2];

pub(crate) async fn run(counter: &Counter, as_json: bool) -> Result<String, BoxError> {
    let catalog = Catalog::load(&counter.file)?;
    let target = Target::find(&catalog, &counter.named).await?;
    target.notes.iter().for_each(note);
    let mut report = String::new();
    for (limit, key) in &target.counters {
        let usage = target.limiter.peek(limit, key).await?;
        if internal::is_per_instance(limit) && usage.blocked_for().is_none() {
            return Err(out_of_reach(limit));
        }
        let periods = periods(&target, &usage).await?;
        if as_json {
            report += &format!("{}\n", to_json(&usage, periods)?);
            continue;
        }
        let quota = usage.limit().quota();
        let left =
            format!("{} of {} remaining", usage.remaining().saturating_sub(usage.credits()), quota.burst());
        let status = match usage.blocked_for() {
            Some(block) if quota.is_unlimited() => format!("not counted, blocked for {}", in_words(block)),
            Some(block) => format!("{left}, blocked for {}", in_words(block)),
            None if quota.is_unlimited() => "not counted".to_owned(),
            None if internal::is_uncapped(quota) => {
                format!("counted without a cap, reset in {}", in_words(usage.reset()))
            }
            None if internal::is_billing_period(quota) => {
                format!("{left}, reset in {}", in_words(usage.reset()))
            }
            None if is_idle(&usage) => format!("{left}; nothing is stored for this key"),
            None if usage.reset().is_zero() => left,
            None => format!("{left}, reset in {:?}", usage.reset()),
        };
        let debt = usage
            .used()
            .checked_sub(quota.burst().saturating_add(quota.overage()))
            .filter(|debt| *debt > 0)
            .map(|debt| format!(", {debt} in debt"));
        let source = if quota == limit.quota() { "" } else { ", under a live override" };
        report += &format!("{}: {status}{}{source}\n", heading(&usage), debt.unwrap_or_default());
        report.extend(periods.map(|periods| billing_lines(&usage, periods)));
    }
    Ok(report)
}

async fn periods(target: &Target<'_>, usage: &Usage) -> Result<Option<Periods>, BoxError> {
    let (limiter, limit) = (&target.limiter, usage.limit());
    if !internal::is_billing_period(limit.quota()) || internal::is_per_instance(limit) {
        return Ok(None);
    }
    let (_, periods) = target.catalog.billing_of(limiter, limit, usage.key()).await?;
    let Some(current) = periods.at(SystemTime::now()) else { return Ok(None) };
    let previous = periods.before(current.start).unwrap_or(current.start..current.start);
    let read = async |time| match limiter.report(limit, usage.key(), time).await {
        Err(error) if error.kind() != StoreErrorKind::Invalid => Err(error),
        result => Ok(result.map_err(|error| error.to_string())),
    };
    Ok(Some([read(current).await?, read(previous).await?]))
}

fn to_json(usage: &Usage, periods: Option<Periods>) -> Result<serde_json::Value, BoxError> {
    let mut object = serde_json::to_value(usage)?;
    object["key"] = usage.key().to_string().into();
    if internal::is_uncapped(usage.limit().quota()) {
        object["quota"] = "unlimited".into();
        object["remaining"] = serde_json::Value::Null;
    }
    for (name, period) in ["current", "previous"].into_iter().zip(periods.into_iter().flatten()) {
        object["credits_spent"] = usage.credits_spent().into();
        object[name] = period.map_or_else(|error| Ok(json!({ "error": error })), serde_json::to_value)?;
    }
    Ok(object)
}

/// The lines that only a billing period has.
fn billing_lines(usage: &Usage, [current, previous]: Periods) -> String {
    let quota = usage.limit().quota();
    let mut lines = format!("  used: {}\n", usage.used());
    lines += &match current {
        // It is more than what is used after a reset, and less after a loss of data.
        Ok(report) if report.restored() > 0 => format!(
            "  spent in this period: {}, without {} that Redis lost and that still count as used\n",
            report.units(),
            report.restored()
        ),
        Ok(report) => format!("  spent in this period: {}\n", report.units()),
        Err(error) => format!("  spent in this period: {error}\n"),
    };
    if internal::is_uncapped(quota) && usage.credits_spent() > 0 {
        lines +=
            &format!("  credits: {} spent, and none are spent under this override\n", usage.credits_spent());
    } else if quota.credits() > 0 || usage.credits_spent() > 0 {
        lines += &format!("  credits: {} left, {} spent\n", usage.credits(), usage.credits_spent());
    }
    if quota.overage() > 0 && !internal::is_uncapped(quota) {
        lines += &format!("  overage: {}\n", usage.overage());
    }
    lines += &match previous {
        Ok(report) => {
            let [start, end] =
                [report.time().start, report.time().end].map(humantime::format_rfc3339_seconds);
            format!("  the period before, from {start} to {end}: {} spent\n", report.units())
        }
        Err(error) => format!("  the period before: {error}\n"),
    };
    lines
}
