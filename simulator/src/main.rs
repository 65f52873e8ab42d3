//! The command behind `tests/simulate`.

use std::{num::NonZero, ops::Range, process::ExitCode, thread};

use clap::Parser;
use weir_simulator::{Case, KnownFault, Redis, Summary, run_seeds};

/// So many seeds reach every listed path.
const SEEDS_FOR_COVERAGE: usize = 300;

/// Simulates a fleet of limiters under faults, once for each seed.
#[derive(Parser)]
#[command(bin_name = "tests/simulate")]
struct Arguments {
    /// One seed such as 7, or a range such as 0..500
    #[arg(value_parser = parse_seeds, default_value = "0..500")]
    seeds: Range<u64>,
    /// Also run the schedules that reach this known fault
    #[arg(long, value_name = "FAULT")]
    with: Option<KnownFault>,
    /// Print every event of the shrunk schedule of the first seed that fails
    #[arg(long)]
    trace: bool,
    /// Print how often each call, fault and rare path was reached
    #[arg(long)]
    coverage: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, String> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let seeds = match text.split_once("..") {
        Some((start, end)) => number(start).zip(number(end)).map(|(start, end)| start..end),
        None => number(text).map(|seed| seed..seed.saturating_add(1)),
    };
    seeds
        .filter(|seeds| !seeds.is_empty())
        .ok_or("write one seed such as 7, or a range such as 0..500".to_owned())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let count = arguments.seeds.clone().count();
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(count);
    let summary = run_seeds(arguments.seeds.clone(), arguments.with, threads);

    print_failures(&summary, &arguments);
    let mut has_passed = summary.failures.is_empty();
    for (path, reached) in summary.coverage.counts() {
        if reached == 0 && count >= SEEDS_FOR_COVERAGE {
            println!("no seed reached {path:?}");
            has_passed = false;
        } else if arguments.coverage {
            println!("{reached:>10} {path:?}");
        }
    }
    println!("{count} seeds, digest {:016x}", summary.digest);
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn print_failures(summary: &Summary, arguments: &Arguments) {
    for (seed, violation) in &summary.failures {
        println!("seed {seed}: {violation}");
    }
    let Some((seed, violation)) = summary.failures.first() else { return };
    let mut redis = Redis::start();
    let shrunk = Case::new(*seed, arguments.with).shrink(&mut redis, violation);
    println!("\nseed {seed}, shrunk:\n{shrunk}");
    if let Some(violation) = shrunk.run(&mut redis, arguments.trace).violation {
        println!("{violation}\n");
    }
}
