//! The command line.

use std::{
    ffi::OsString,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use tower_weir::{BoxError, internal::parse_duration};

use crate::{
    operator::{
        Named,
        refusals::{DEFAULT_SINCE, parse_since},
        reports::{Period, parse_date},
    },
    server::{DEFAULT_LISTEN, Format, address},
};

/// A rate-limiting reverse proxy whose instances share their limits through Redis.
///
/// With no command, runs a demo: 10 requests a minute, counted in memory, in front of a built-in
/// upstream, with the console.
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
    /// Run the frontends that FILE names; it reloads FILE when that changes and on SIGHUP, and drains on SIGTERM
    Serve {
        /// The rules file
        file: PathBuf,
        /// How to write the log on standard error; RUST_LOG sets the level
        #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
        log_format: Format,
        /// How long requests in flight may take after SIGTERM
        #[arg(long, value_name = "TIME", default_value = "25s", value_parser = parse_duration)]
        drain_timeout: Duration,
        /// How long to go on accepting after SIGTERM, while /readyz fails
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        drain_delay: Option<Duration>,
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
        /// The request's path, such as /users/1?page=2, or its whole URL
        path: String,
        /// A header of the request, such as 'User-Agent: bot'
        #[arg(short = 'H', long = "header", value_name = "HEADER")]
        headers: Vec<String>,
        /// The client's address
        #[arg(long, value_name = "ADDRESS")]
        ip: Option<std::net::IpAddr>,
    },
    /// Show what a key has left under a limit, without charging it
    Inspect {
        #[command(flatten)]
        counter: Counter,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List what every key, or one KEY, has used of a billing period, for invoices
    Usage(Usage),
    /// Forget what a key has used under a limit, and lift its block
    Reset(Counter),
    /// Lift a key's block under a limit, and leave its usage
    Unblock(Counter),
    /// Show who is refused most, and then who uses the most of each limit, across all instances
    Top(Top),
    /// Serve a page that shows who is being refused, with a JSON API, and print its URL
    Console {
        /// The rules file
        file: PathBuf,
        /// Where to listen; the default is a free port on loopback
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0", hide_default_value = true, value_parser = address)]
        listen: SocketAddr,
        /// Allow no changes
        #[arg(long)]
        read_only: bool,
    },
    /// Deny a key under a limit for a time, whatever quota it gets; `unblock` lifts that
    Block {
        #[command(flatten)]
        counter: Counter,
        /// How long, such as 1h
        #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
        time: Duration,
    },
    /// Give a key another rate under a limit, on all instances and without a deploy
    Override {
        #[command(flatten)]
        counter: Counter,
        /// The rate, such as 5000/min or unlimited
        #[arg(long, required_unless_present = "clear")]
        rate: Option<String>,
        /// How long, such as 6h; without this it stays
        #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
        time: Option<Duration>,
        /// End the key's override
        #[arg(long, conflicts_with_all = ["rate", "time"])]
        clear: bool,
    },
    /// List the live overrides, and the blocks that `block` has made
    Overrides {
        /// The rules file
        file: PathBuf,
    },
    /// Load the usage that instances wrote to their logs because Redis was unavailable; safe to repeat
    Recover {
        /// The rules file
        file: PathBuf,
        /// Logs of gateways or applications, as text or JSON, plain or gzipped; - for standard input
        #[arg(required = true)]
        logs: Vec<PathBuf>,
    },
    /// Show what the rules would have done to the traffic in access logs; connects to nothing
    Replay {
        /// The rules file
        file: PathBuf,
        /// Logs of nginx, Apache, Caddy, Traefik or Envoy, bare or collected, plain or gzipped; - or none for standard input
        logs: Vec<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Also write a report with charts to this file
        #[arg(long, value_name = "OUT")]
        html: Option<PathBuf>,
    },
    /// Print the script that makes SHELL complete this program's commands and options
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

pub(crate) fn completions(shell: Shell) -> Result<String, BoxError> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
    Ok(String::from_utf8(script)?)
}

#[derive(Args)]
pub(crate) struct Counter {
    /// The rules file
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) named: Named,
}

#[derive(Args)]
pub(crate) struct Top {
    /// The rules file
    pub(crate) file: PathBuf,
    /// Only the limit of this name
    pub(crate) limit: Option<String>,
    /// Show only the keys that are refused most, which needs no scan
    #[arg(long)]
    pub(crate) refused: bool,
    /// How far back to count refusals, up to 24h
    #[arg(long, value_name = "TIME", default_value = DEFAULT_SINCE, value_parser = parse_since)]
    pub(crate) since: Duration,
    /// Print the usage as JSON, or with --refused the refusals
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Usage {
    #[command(flatten)]
    pub(crate) counter: Counter,
    /// Which of each key's billing periods; the default is the current one
    #[arg(long, value_enum, ignore_case = true, conflicts_with_all = ["from", "to"])]
    pub(crate) period: Option<Period>,
    /// The first UTC day, such as 2026-01-01, or a time such as 2026-01-01T00:00:00+01:00
    #[arg(long, value_name = "DATE", requires = "to", value_parser = parse_date)]
    pub(crate) from: Option<SystemTime>,
    /// The day after the last one, or the time at which to stop
    #[arg(long, value_name = "DATE", requires = "from", value_parser = parse_date)]
    pub(crate) to: Option<SystemTime>,
    /// Also list each UTC day
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) by: Option<By>,
    /// Print one JSON object on each line
    #[arg(long, conflicts_with = "csv")]
    pub(crate) json: bool,
    /// Print CSV
    #[arg(long)]
    pub(crate) csv: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum By {
    Day,
}

impl Cli {
    pub(crate) fn read() -> Self {
        Self::parse_from(flags_first(std::env::args_os().collect()))
    }
}

/// A key may start with a hyphen, and flags may follow it. clap allows only one of the two, so for the commands that
/// take a key, this moves the flags ahead of a `--`.
fn flags_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let mut cli = Cli::command();
    cli.build();
    let command = arguments.get(1).and_then(|name| cli.find_subcommand(name));
    let Some(command) =
        command.filter(|command| command.get_positionals().any(|argument| argument.get_id() == "key"))
    else {
        return arguments;
    };
    let mut rest = arguments.split_off(2).into_iter();
    let mut values = Vec::new();
    while let Some(argument) = rest.next() {
        let text = argument.to_string_lossy().into_owned();
        let name = text.strip_prefix("--").map(|flag| flag.split_once('=').map_or(flag, |(name, _)| name));
        match command.get_arguments().find(|flag| name.is_some() && flag.get_long() == name) {
            _ if text == "--" => values.extend(&mut rest),
            Some(flag) if flag.get_action().takes_values() && !text.contains('=') => {
                arguments.extend([argument].into_iter().chain(rest.next()))
            }
            // clap refuses a mistyped flag, which would otherwise be taken for the key.
            _ if name.is_some() || text == "-h" && values.len() < 2 => arguments.push(argument),
            _ => values.push(argument),
        }
    }
    arguments.into_iter().chain(["--".into()]).chain(values).collect()
}
