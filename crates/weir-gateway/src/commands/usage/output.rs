//! Writes reports as a table, as JSON or as CSV.

use std::{
    io::{self, BufWriter, Stdout, Write},
    ops::Range,
    time::SystemTime,
};

use tower_weir::{Day, Report};

use crate::{
    cli::Usage,
    commands::{note::note, plural::counted},
    operator::reports,
};

pub(super) struct Output {
    format: Format,
    by_day: bool,
    has_heading: bool,
    /// The time of the table's last heading.
    time: Option<Range<SystemTime>>,
    with_restored: u64,
    with_undated: u64,
}

enum Format {
    Table(BufWriter<Stdout>),
    Json(BufWriter<Stdout>),
    Csv(Box<csv::Writer<Stdout>>),
}

impl Output {
    pub(super) fn new(usage: &Usage) -> Self {
        let format = match (usage.json, usage.csv) {
            (true, _) => Format::Json(BufWriter::new(io::stdout())),
            (_, true) => Format::Csv(Box::new(csv::Writer::from_writer(io::stdout()))),
            _ => Format::Table(BufWriter::new(io::stdout())),
        };
        Self {
            format,
            by_day: usage.by.is_some(),
            has_heading: false,
            time: None,
            with_restored: 0,
            with_undated: 0,
        }
    }

    pub(super) fn write(&mut self, report: &Report) -> io::Result<()> {
        self.with_restored += u64::from(report.restored() > 0);
        self.with_undated += u64::from(report.undated_credits() > 0);
        self.write_csv_heading()?;
        let days = report.days().filter(|_| self.by_day);
        // A stored key starts with its kind, such as `id:`, so no spreadsheet takes it for a number or a formula.
        let key = report.key().to_string();
        let [from, to] = [report.time().start, report.time().end].map(text);
        match &mut self.format {
            Format::Table(out) => {
                if self.time.replace(report.time()) != Some(report.time()) {
                    writeln!(out, "from {from} to {to}\n       units      credits  key")?;
                }
                writeln!(out, "{:>12} {:>12}  {key}{}", report.units(), report.credits(), remarks(report))?;
                for day in days {
                    writeln!(out, "{:>12} {:>12}    {}", day.units(), day.credits(), dates(day))?;
                }
            }
            Format::Json(out) => writeln!(out, "{}", reports::to_json(report, self.by_day)?)?,
            Format::Csv(out) if self.by_day => {
                for day in days {
                    out.serialize((&key, dates(day), day.units(), day.credits())).map_err(io_error)?;
                }
            }
            Format::Csv(out) => {
                out.serialize((&key, from, to, report.units(), report.credits(), report.restored()))
                    .map_err(io_error)?;
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.write_csv_heading()?;
        match &mut self.format {
            Format::Table(out) if self.time.is_none() => {
                writeln!(out, "no key has a count").and_then(|()| out.flush())?
            }
            Format::Table(out) | Format::Json(out) => out.flush()?,
            Format::Csv(out) => out.flush()?,
        }
        if let keys @ 1.. = self.with_restored {
            let keys = counted(keys, "key", "keys");
            note(format_args!(
                "Redis lost usage of {keys}, which is left out of the units; --json has it as `restored`"
            ));
        }
        if let keys @ 1.. = self.with_undated {
            let keys = counted(keys, "key", "keys");
            note(format_args!(
                "an earlier release spent credits of {keys} on unknown days; --json has them as `undated_credits`"
            ));
        }
        Ok(())
    }

    fn write_csv_heading(&mut self) -> io::Result<()> {
        let Format::Csv(out) = &mut self.format else { return Ok(()) };
        let heading =
            if self.by_day { "key,date,units,credits" } else { "key,from,to,units,credits,restored" };
        if !std::mem::replace(&mut self.has_heading, true) {
            out.write_record(heading.split(',')).map_err(io_error)?;
        }
        Ok(())
    }
}

fn text(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// A date, or for merged days an ISO 8601 interval such as `2026-01-01/P30D`.
fn dates(day: &Day) -> String {
    match day.length() {
        1 => day.date(),
        days => format!("{}/P{days}D", day.date()),
    }
}

fn remarks(report: &Report) -> String {
    let amounts = [(report.restored(), "restored"), (report.undated_credits(), "undated credits")];
    amounts
        .iter()
        .filter(|(units, _)| *units > 0)
        .map(|(units, what)| format!("  and {units} {what}"))
        .collect()
}

/// The crate's own conversion hides the kind, by which a closed pipe is known.
fn io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}
