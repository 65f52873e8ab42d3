//! Loads the usage that instances have written to their logs. Each line has an id, so loading it twice changes nothing.

mod line;

use std::{
    collections::{BTreeMap, HashSet},
    io::{BufRead, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::join_all;
use tower_weir::{BoxError, Charge, Limiter, StoreError, StoreErrorKind, internal};

use self::line::UsageLine;
use super::{plural::counted, replay};
use crate::{operator::Catalog, plans::StoredPlan};

/// Redis remembers an id for 7 days from when it was first loaded, which is after it was logged.
const MAX_AGE: Duration = Duration::from_secs(7 * 86_400);
/// A line of usage is far shorter, so a longer one is skipped unread.
const MAX_LINE: u64 = 1 << 16;
const PAGE: usize = 512;
const MAX_LISTED: usize = 10;

#[derive(Default)]
struct Found {
    /// Each line with its file and number.
    usage: Vec<(String, UsageLine)>,
    in_doubt: usize,
    /// Where Weir's target stands in a line that is not Weir's own.
    mentions: Vec<String>,
    refusals: Vec<String>,
}

pub(crate) async fn run(file: &Path, logs: &[PathBuf]) -> Result<String, BoxError> {
    let catalog = Catalog::load(file)?;
    let limiter = catalog.limiter()?;
    let mut found = Found::default();
    logs.iter().try_for_each(|log| found.read(log))?;
    // One line can be in two of the logs.
    let mut seen = HashSet::new();
    found.usage.retain(|(_, line)| {
        seen.insert((line.id.clone(), line.limit.name().to_owned(), line.key.clone(), line.units))
    });
    limiter.ping().await?;

    // Redis stops a refund at zero, so refunds go after all the usage.
    let (charges, refunds): (Vec<_>, Vec<_>) = found.usage.iter().partition(|(_, line)| line.units > 0);
    let mut loaded = Vec::new();
    for page in charges.chunks(PAGE).chain(refunds.chunks(PAGE)) {
        let results = join_all(page.iter().map(|(_, line)| load(&catalog, &limiter, line))).await;
        for ((place, line), result) in page.iter().zip(results) {
            match result {
                Ok(()) => loaded.push(line),
                Err(error) if matches!(error.kind(), StoreErrorKind::Invalid | StoreErrorKind::BadKey) => {
                    found.refusals.push(format!("{place}: {error}"));
                }
                Err(error) => {
                    return Err(format!("{error}; run this again, which loads nothing twice").into());
                }
            }
        }
    }
    found.report(&loaded)
}

async fn load(catalog: &Catalog, limiter: &Limiter, line: &UsageLine) -> Result<(), StoreError> {
    // A customer who was first seen during the outage has no stored plan, and the invoice needs their billing day.
    if catalog.has_stored_plans(&line.limit) {
        StoredPlan::write_if_missing(limiter, &line.limit, &line.key).await?;
    }
    let charge =
        Charge::new(&line.limit, &line.key).cost(line.units.unsigned_abs()).made_at(line.time).once(&line.id);
    let result = match line.units {
        0.. => internal::record_as_given(limiter, vec![charge]).await,
        _ => internal::refund_as_given(limiter, vec![charge]).await,
    };
    result.map(drop)
}

impl Found {
    fn read(&mut self, log: &Path) -> Result<(), String> {
        let (name, raw) = replay::open(log)?;
        let mut bytes = replay::decode(&name, raw)?;
        let mut buffer = Vec::new();
        for number in 1u64.. {
            let unreadable = |error| format!("{name}:{number}: cannot read on: {error}; is the file whole?");
            buffer.clear();
            match (&mut bytes).take(MAX_LINE).read_until(b'\n', &mut buffer).map_err(unreadable)? as u64 {
                0 => break,
                MAX_LINE if !buffer.ends_with(b"\n") => _ = bytes.skip_until(b'\n').map_err(unreadable)?,
                _ => self.add(&String::from_utf8_lossy(&buffer), || format!("{name}:{number}"))?,
            }
        }
        Ok(())
    }

    fn add(&mut self, text: &str, place: impl Fn() -> String) -> Result<(), String> {
        if !text.contains(internal::USAGE_TARGET) {
            return Ok(());
        }
        if text.trim().contains('\r') && !text.ends_with('\n') {
            return Err(format!("{}: its lines end in CR alone; convert them to LF", place()));
        }
        match line::read(text) {
            None => self.mentions.push(place()),
            Some(Err(problem)) => self.refusals.push(format!("{}: {problem}; is the line whole?", place())),
            Some(Ok(line)) if line.is_in_doubt => self.in_doubt += 1,
            Some(Ok(line)) if line.logged_at.elapsed().is_ok_and(|age| age >= MAX_AGE) => self.refusals.push(format!(
                "{}: the line is over 7 days old, so Redis no longer knows whether it was loaded; correct that invoice by hand",
                place()
            )),
            Some(Ok(line)) => self.usage.push((place(), line)),
        }
        Ok(())
    }

    fn report(&self, loaded: &[&UsageLine]) -> Result<String, BoxError> {
        let mut by_limit: BTreeMap<&str, (u128, u128)> = BTreeMap::new();
        for line in loaded {
            let (used, refunded) = by_limit.entry(line.limit.name()).or_default();
            let sum = if line.units > 0 { used } else { refunded };
            *sum += u128::from(line.units.unsigned_abs());
        }
        let mut report = format!(
            "{} in Redis; any that were loaded before have not been counted again\n",
            counted(loaded.len(), "line is", "lines are")
        );
        for (limit, (used, refunded)) in by_limit {
            let used = counted(used, "unit", "units");
            report += &format!("  limit {limit:?}: {used} used, {refunded} refunded\n");
        }
        if self.in_doubt > 0 {
            report += &format!(
                "{} skipped, as Redis may have those units already\n",
                counted(self.in_doubt, "line in doubt is", "lines in doubt are")
            );
        }
        if let [first, ..] = &self.mentions[..] {
            report += &format!(
                "{} skipped for naming {} without the form of Weir's log, the first at {first}; if Weir wrote such a line, take off what stands before its time\n",
                counted(self.mentions.len(), "line is", "lines are"),
                internal::USAGE_TARGET,
            );
        }
        if self.refusals.is_empty() {
            return Ok(report);
        }
        let _ = std::io::stdout().write_all(report.as_bytes());
        let listed = &self.refusals[..self.refusals.len().min(MAX_LISTED)];
        let lines = counted(self.refusals.len(), "line is", "lines are");
        Err(format!("{lines} refused:\n{}", listed.join("\n")).into())
    }
}
