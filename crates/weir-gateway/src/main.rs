//! `weir`: a rate-limiting reverse proxy, and a source of decisions for other proxies. It is
//! built on `tower-weir`.

mod capacity;
mod cli;
mod commands;
mod console;
mod frontends;
mod header_table;
mod lifetime;
mod operator;
mod plans;
mod request_target;
mod server;
mod tls;

use std::{io::Write, process::ExitCode};

use tower_weir::BoxError;

use self::{
    cli::{Cli, Command},
    server::{demo, logging, serve, standalone_console},
};

fn main() -> ExitCode {
    let cli = Cli::read();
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
            let _log = logging::start(logging::Format::Text);
            demo::run(&cli.listen).await.map(|()| String::new())
        }
        Some(Command::Serve { file, log_format, drain_timeout, drain_delay }) => {
            let _log = logging::start(log_format);
            serve::file(file, drain_delay.unwrap_or_default(), drain_timeout).await.map(|()| String::new())
        }
        Some(Command::Check { file, connect }) => commands::check::run(&file, connect).await,
        Some(Command::Explain { file, method, path, headers, ip }) => {
            commands::explain::run(&file, &method, &path, &headers, ip)
        }
        Some(Command::Inspect { counter, json }) => commands::inspect::run(&counter, json).await,
        Some(Command::Usage(usage)) => commands::usage::run(&usage).await,
        Some(Command::Reset(counter)) => commands::change::run(&counter, operator::reset::apply).await,
        Some(Command::Unblock(counter)) => commands::change::unblock(&counter).await,
        Some(Command::Top(top)) => commands::top::run(&top).await,
        Some(Command::Console { file, listen, read_only }) => {
            let _log = logging::start(logging::Format::Text);
            standalone_console::run(file, listen, read_only).await.map(|()| String::new())
        }
        Some(Command::Block { counter, time }) => {
            commands::change::run(&counter, async |target| operator::block::apply(target, time).await).await
        }
        Some(Command::Override { counter, rate: Some(rate), time, .. }) => {
            commands::change::run(&counter, async |target| {
                operator::overrides::set(target, &rate, time).await
            })
            .await
        }
        Some(Command::Override { counter, rate: None, .. }) => {
            commands::change::clear_override(&counter).await
        }
        Some(Command::Overrides { file }) => commands::change::list(&file).await,
        Some(Command::Recover { file, logs }) => commands::recover::run(&file, &logs).await,
        Some(Command::Completions { shell }) => cli::completions(shell),
        Some(Command::Replay { file, logs, json, html }) => {
            commands::replay::run(&file, &logs, json, html.as_deref())
        }
    }
}
