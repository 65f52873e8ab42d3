//! Weir beside the last release and the fastest peers.
//!
//! The machine's speed swings within seconds, so only contenders that take short turns give ratios that repeat. Each one's load
//! comes from a process of its own, which is stopped while the others have their turns.

use std::{
    process::{Child, Command, Stdio},
    slice,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use weir_tests::{Nginx, Process, Redis, free_port};

use crate::{
    gateway::{self, beside, nginx_with_limit},
    load::{grouped, quantile, table},
    plot,
    release_race::cpu_us,
};

/// The differences from the last release are a few percent, so they need more rounds than other figures do.
const ROUNDS: usize = 9;
const TURN: Duration = Duration::from_millis(50);
/// Each contender runs for this long in a round.
const SECONDS: usize = 1;
const PLENTY: u32 = 1_000_000_000;
const PEER: &str = "tower-rate-limit-redis";
const GOVERNOR: &str = "tower_governor";

#[derive(Clone, Copy)]
struct Work {
    title: &'static str,
    /// As the racer names it.
    limiter: &'static str,
    peer: Option<&'static str>,
    per_minute: u32,
    keys: u32,
    callers: u32,
}

const MANY_KEYS: Work = Work {
    title: "100,000 keys",
    limiter: "redis",
    peer: Some(PEER),
    per_minute: 100,
    keys: 100_000,
    callers: 256,
};

const WORKS: [Work; 7] = [
    MANY_KEYS,
    Work { title: "One key, admitted", per_minute: PLENTY, keys: 1, ..MANY_KEYS },
    Work { title: "One key, denied", keys: 1, ..MANY_KEYS },
    Work { title: "100,000 keys, 64 callers", callers: 64, ..MANY_KEYS },
    Work { title: "One caller", callers: 1, ..MANY_KEYS },
    Work { title: "In memory", limiter: "memory", peer: Some(GOVERNOR), ..MANY_KEYS },
    Work {
        title: "A paid plan",
        limiter: "plan",
        peer: None,
        per_minute: 60_000,
        keys: 10_000,
        callers: 256,
    },
];

/// One contender's figures in one round.
#[derive(Clone, Copy)]
struct Score {
    per_second: f64,
    redis_us: f64,
}

/// Each round has the scores of this tree, of the last release, and of the peer if there is one.
struct Rounds(Vec<Vec<Score>>);

pub fn run() {
    table(
        "The race",
        "work | threads | decisions/s: now, last release, peer | Redis µs: the same | now × peer | last release × peer | now × last release",
    );
    let mut chart = Vec::new();
    for work in WORKS {
        for threads in [1, 2] {
            let rounds = Rounds::of(|| work.round(threads));
            rounds.print(work.title, threads);
            if threads == 2 && chart.len() < 3 {
                chart.push((work.title, [("Weir", rounds.rate(0)), (PEER, rounds.rate(2))]));
            }
        }
    }
    behind_a_socket().print("In memory, behind a socket", 1);
    gateways().print("The gateway with a Redis limit, beside nginx", 2);
    plot::throughput(&chart);
}

impl Work {
    /// Each contender starts afresh, with an empty Redis of its own.
    fn round(self, threads: u32) -> Vec<Score> {
        let mut racers = vec![("weir-racer", self.limiter), ("weir-racer-released", self.limiter)];
        racers.extend(self.peer.map(|peer| ("weir-racer", peer)));
        let servers = Vec::from_iter(racers.iter().map(|_| Redis::start()));
        let cpu_before = Vec::from_iter(servers.chunks(1).map(cpu_us));
        let ms = 1000 * load_seconds(racers.len());
        let loads = racers.iter().zip(&servers).map(|((program, limiter), redis)| {
            let Self { per_minute, keys, callers, .. } = self;
            let arguments =
                format!("{limiter} {} {per_minute} {threads} load {keys} {callers} {ms}", redis.url());
            let mut command = beside(program);
            command.args(arguments.split(' '));
            command
        });
        let outputs = take_turns(loads.collect());
        let score = |((output, redis), before): ((String, &Redis), f64)| {
            let decisions: f64 = output.trim().parse().unwrap();
            let redis_us = (cpu_us(slice::from_ref(redis)) - before) / decisions;
            Score { per_second: decisions / SECONDS as f64, redis_us }
        };
        outputs.into_iter().zip(&servers).zip(cpu_before).map(score).collect()
    }
}

fn behind_a_socket() -> Rounds {
    let racers = [("weir-racer", "memory"), ("weir-racer-released", "memory"), ("weir-racer", GOVERNOR)];
    let servers = racers.map(|(program, limiter)| {
        let port = free_port();
        let mut process =
            Process::spawn(beside(program).args(format!("{limiter} - {PLENTY} 1 serve {port}").split(' ')));
        process.address_after("listening");
        (process, port)
    });
    Rounds::of(|| under_wrk(servers.each_ref().map(|(_, port)| *port)))
}

fn gateways() -> Rounds {
    let folder = tempfile::tempdir().unwrap();
    let upstream = Nginx::start("1", "", "return 200 'hello';");
    let nginx = nginx_with_limit(&upstream);
    let gateways = ["weir", "weir-released"].map(|program| {
        let redis = Redis::start();
        let store = format!("[store]\nurl = '{}'\non_failure = 'closed'\n", redis.url());
        let rules = format!("{store}[[limit]]\nname = 'api'\nrate = '{PLENTY}/min'\n");
        (gateway::start(beside(program), folder.path(), upstream.port, &rules), redis)
    });
    let [now, released] = gateways.each_ref().map(|((_, port), _)| *port);
    Rounds::of(|| under_wrk([now, released, nginx.port]))
}

fn under_wrk(ports: [u16; 3]) -> Vec<Score> {
    let loads = ports.map(|port| {
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "-c100",
            &format!("-d{}s", load_seconds(ports.len())),
            &format!("http://127.0.0.1:{port}/"),
        ]);
        wrk
    });
    let score = |report: String| {
        assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
        let (requests, _) = report.lines().find_map(|line| line.split_once(" requests in")).unwrap();
        Score { per_second: requests.trim().parse::<f64>().unwrap() / SECONDS as f64, redis_us: 0.0 }
    };
    take_turns(loads.into()).into_iter().map(score).collect()
}

/// How long each of so many loads is told to last. That leaves time to spare after the last turn.
fn load_seconds(loads: usize) -> usize {
    SECONDS * loads + 1
}

/// Gives each of the `loads` the same number of turns, and returns what each has printed.
fn take_turns(mut loads: Vec<Command>) -> Vec<String> {
    let signal = |child: &Child, signal| kill_process(Pid::from_child(child), signal).unwrap();
    let mut children = Vec::new();
    for load in &mut loads {
        let child = load.stdout(Stdio::piped()).spawn().unwrap();
        sleep(TURN);
        signal(&child, Signal::STOP);
        children.push(child);
    }
    let end = Instant::now() + Duration::from_secs(load_seconds(loads.len()) as u64);
    let mut order = Vec::from_iter(&children);
    for _ in 1..1000 * SECONDS / TURN.as_millis() as usize {
        // A load's speed can depend on which one ran before it, so a fixed order would favour one of them.
        fastrand::shuffle(&mut order);
        for child in &order {
            signal(child, Signal::CONT);
            sleep(TURN);
            signal(child, Signal::STOP);
        }
    }
    // Every load's time runs out while it is stopped, so none gets a part of a turn more than another.
    sleep(end.saturating_duration_since(Instant::now()));
    let finish = |child: Child| {
        signal(&child, Signal::CONT);
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "a load ended with {}", output.status);
        String::from_utf8(output.stdout).unwrap()
    };
    children.into_iter().map(finish).collect()
}

impl Rounds {
    fn of(round: impl FnMut() -> Vec<Score>) -> Self {
        Self(std::iter::repeat_with(round).take(ROUNDS).collect())
    }

    fn median(&self, figure: impl Fn(&[Score]) -> f64) -> f64 {
        quantile(&mut Vec::from_iter(self.0.iter().map(|round| figure(round))), 0.5)
    }

    fn rate(&self, contender: usize) -> f64 {
        self.median(|round| round[contender].per_second)
    }

    fn print(&self, title: &str, threads: u32) {
        let contenders = 0..self.0[0].len();
        let rates = Vec::from_iter(contenders.clone().map(|contender| grouped(self.rate(contender))));
        let redis_us = |contender: usize| format!("{:.2}", self.median(|round| round[contender].redis_us));
        let redis_us = Vec::from_iter(contenders.clone().map(redis_us));
        let ratios = [(0, 2), (1, 2), (0, 1)].map(|(one, other)| match contenders.contains(&other) {
            true => format!("{:.2}", self.median(|round| round[one].per_second / round[other].per_second)),
            false => String::new(),
        });
        println!(
            "| {title} | {threads} | {} | {} | {} |",
            rates.join("; "),
            redis_us.join("; "),
            ratios.join(" | ")
        );
    }
}
