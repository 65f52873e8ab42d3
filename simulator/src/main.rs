//! The command behind `tests/simulate`.

use std::{
    io::{self, Write},
    num::NonZero,
    ops::Range,
    process::ExitCode,
    thread,
};

use clap::Parser;
use weir_simulator::{Case, Redis, Summary, run_seeds};

/// So many seeds reach every listed path.
const SEEDS_FOR_COVERAGE: usize = 300;

/// Simulates a fleet of limiters under faults, once for each seed.
#[derive(Parser)]
#[command(bin_name = "tests/simulate")]
struct Arguments {
    /// One seed such as 7, or a range such as 0..500, which leaves out 500
    #[arg(value_parser = parse_seeds, default_value = "0..500")]
    seeds: Range<u64>,
    /// Print every event of the shrunk schedule of the first seed that fails
    #[arg(long)]
    trace: bool,
    /// Print how often each call, fault and rare path was reached
    #[arg(long)]
    coverage: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let seeds = match text.split_once("..") {
        Some((start, end)) => number(start).zip(number(end)).map(|(start, end)| start..end),
        None => number(text).map(|seed| seed..seed.saturating_add(1)),
    };
    match seeds {
        None => Err("write one seed such as 7, or a range such as 0..500"),
        Some(seeds) if seeds.is_empty() => Err("the range is empty; its end must be higher than its start"),
        Some(seeds) => Ok(seeds),
    }
}

fn main() -> io::Result<ExitCode> {
    let arguments = Arguments::parse();
    let count = arguments.seeds.clone().count();
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(count);
    let summary = run_seeds(arguments.seeds.clone(), threads);

    let out = &mut io::stdout().lock();
    print_failures(out, &summary, &arguments)?;
    let mut has_passed = summary.failures.is_empty();
    for (path, reached) in summary.coverage.counts() {
        if reached == 0 && count >= SEEDS_FOR_COVERAGE {
            writeln!(out, "no seed reached {path:?}")?;
            has_passed = false;
        } else if arguments.coverage {
            writeln!(out, "{reached:>10} {path:?}")?;
        }
    }
    writeln!(out, "{} of {count} failed, digest {:016x}", summary.failures.len(), summary.digest)?;
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_failures(out: &mut impl Write, summary: &Summary, arguments: &Arguments) -> io::Result<()> {
    for (seed, violation) in &summary.failures {
        writeln!(out, "seed {seed}: {violation}")?;
    }
    let Some((seed, violation)) = summary.failures.first() else {
        if arguments.trace {
            writeln!(out, "no seed failed, so there is no trace")?;
        }
        return Ok(());
    };
    let mut redis = Redis::start();
    let shrunk = Case::new(*seed).shrink(&mut redis, violation);
    writeln!(out, "\nseed {seed}, shrunk, with each step's time in ms:\n{shrunk}")?;
    let report = shrunk.run(&mut redis, arguments.trace);
    for event in &report.trace {
        writeln!(out, "{event}")?;
    }
    if let Some(violation) = report.violation {
        writeln!(out, "{violation}\n")?;
    }
    if !arguments.trace {
        writeln!(out, "to see its events, run: tests/simulate {seed} --trace")?;
    }
    Ok(())
}
