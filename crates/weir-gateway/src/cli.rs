//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use tower_weir::config::parse_duration;

use crate::{logging::Format, settings::DEFAULT_LISTEN};

/// A rate-limiting reverse proxy whose instances share their limits through Redis.
///
/// With no command, runs a demo: 10 requests a minute, counted in memory, in front of a built-in
/// upstream.
#[derive(Parser)]
#[command(name = "weir", version, args_conflicts_with_subcommands = true)]
pub(crate) struct Cli {
    /// Where the demo listens
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_LISTEN)]
    pub(crate) listen: String,
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the proxy; it reloads FILE when that changes and on SIGHUP, and drains on SIGTERM
    Serve {
        /// The rules file
        file: PathBuf,
        /// How to write the log on standard error; RUST_LOG sets the level
        #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
        log_format: Format,
        /// How long requests in flight may take after SIGTERM
        #[arg(long, value_name = "TIME", default_value = "25s", value_parser = parse_duration)]
        drain_timeout: Duration,
    },
    /// Check FILE; exit 1 with the line and the cause if it is wrong
    Check {
        /// The rules file
        file: PathBuf,
        /// Also try the real script on the store, and exit 1 if limits would not be enforced
        #[arg(long)]
        connect: bool,
    },
    /// Say which limits apply to a request, and why
    Explain {
        /// The rules file
        file: PathBuf,
        /// The request's method, such as GET
        method: String,
        /// The request's path, such as /users/1
        path: String,
    },
    /// Show what a key has left under a limit, without charging it
    Inspect(Counter),
    /// Forget what a key has used under a limit, and lift its block
    Reset(Counter),
}

#[derive(Args)]
pub(crate) struct Counter {
    /// The rules file
    pub(crate) file: PathBuf,
    /// The limit's name
    pub(crate) limit: String,
    /// The plain value, such as an IP address or an API key: one for each part of a list of keys, and
    /// none for `global`
    #[arg(allow_hyphen_values = true)]
    pub(crate) key: Vec<String>,
}
