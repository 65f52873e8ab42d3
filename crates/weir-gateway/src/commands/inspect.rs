use std::time::{Duration, SystemTime};

use tower_weir::{BoxError, Limiter, Usage, internal};

use super::target::{Target, heading, in_words, is_idle, out_of_reach};
use crate::cli::Counter;

pub(crate) async fn run(counter: &Counter) -> Result<String, BoxError> {
    let target = Target::find(counter).await?;
    let mut report = String::new();
    for (limit, key) in &target.counters {
        let usage = target.limiter.peek(limit, key).await?;
        if internal::is_per_instance(limit) && usage.blocked_for().is_none() {
            return Err(out_of_reach(limit));
        }
        let quota = usage.limit().quota();
        let left =
            format!("{} of {} remaining", usage.remaining().saturating_sub(usage.credits()), quota.burst());
        let status = match usage.blocked_for() {
            Some(block) if quota.is_unlimited() => format!("not counted, blocked for {}", in_words(block)),
            Some(block) => format!("{left}, blocked for {}", in_words(block)),
            None if quota.is_unlimited() => "not counted".to_owned(),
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
        if internal::is_billing_period(quota) && !internal::is_per_instance(limit) {
            report += &billing_lines(&target.limiter, &usage).await?;
        }
    }
    Ok(report)
}

/// The lines that only a billing period has.
async fn billing_lines(limiter: &Limiter, usage: &Usage) -> Result<String, BoxError> {
    let quota = usage.limit().quota();
    let mut lines = format!("  used: {}\n", usage.used());
    let current = quota.window_at(SystemTime::now());
    if let Some(current) = current.clone() {
        // It is more than what is used after a reset.
        lines += &format!(
            "  spent in this period: {}\n",
            limiter.spent(usage.limit(), usage.key(), current).await?
        );
    }
    if quota.credits() > 0 || usage.credits_spent() > 0 {
        lines += &format!("  credits: {} left, {} spent\n", usage.credits(), usage.credits_spent());
    }
    if quota.overage() > 0 {
        lines += &format!("  overage: {}\n", usage.overage());
    }
    let previous = current.and_then(|now| quota.window_at(now.start - Duration::from_millis(1)));
    if let Some(previous) = previous {
        let [start, end] = [previous.start, previous.end].map(humantime::format_rfc3339_seconds);
        let spent = limiter.spent(usage.limit(), usage.key(), previous).await?;
        lines += &format!("  the period before, from {start} to {end}: {spent} spent\n");
    }
    Ok(lines)
}
