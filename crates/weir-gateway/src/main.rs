//! `weir`: a rate-limiting reverse proxy, built on the public API of `tower-weir`.

mod admin;
mod cli;
mod commands;
mod demo;
mod listener;
mod logging;
mod proxy;
mod reload;
mod serve;
mod settings;
mod workers;

use std::{io::Write, process::ExitCode};

use clap::Parser;
use tower_weir::BoxError;

use self::cli::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let result = runtime.map_err(BoxError::from).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(report) => {
            // A closed pipe is the reader's choice.
            let _ = std::io::stdout().write_all(report.as_bytes());
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "weir: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Gives what to print.
async fn run(cli: Cli) -> Result<String, BoxError> {
    match cli.command {
        None => {
            logging::start(logging::Format::Text);
            demo::run(&cli.listen).await.map(|()| String::new())
        }
        Some(Command::Serve { file, log_format, drain_timeout }) => {
            logging::start(log_format);
            serve::file(file, drain_timeout).await.map(|()| String::new())
        }
        Some(Command::Check { file, connect }) => commands::check(&file, connect).await,
        Some(Command::Explain { file, method, path }) => commands::explain(&file, &method, &path),
        Some(Command::Inspect(counter)) => commands::inspect(&counter).await,
        Some(Command::Reset(counter)) => commands::reset(&counter).await,
    }
}
