//! This build beside the last release, in processes that take short turns. The machine's speed swings within seconds, so
//! only that gives ratios that repeat.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
};

use weir_tests::{Cluster, Fault, Redis, Relay};

use crate::{
    gateway::beside,
    load::{grouped, quantile, table},
};

const KEYS: u32 = 100_000;
const TURN_MS: u32 = 50;
const TURNS: usize = 20;
const ROUNDS: usize = 5;
const MONTH: &str = "1000000000/month";
/// `benches/run` builds these beside this program.
const PROGRAMS: [&str; 2] = ["weir-contender-released", "weir-contender"];

struct Contender(Child);

impl Contender {
    fn start(program: &str, quota: &str, urls: impl IntoIterator<Item = String>) -> Self {
        let mut command = beside(program);
        Self(command.arg(quota).args(urls).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn run(&mut self, command: &str) -> f64 {
        writeln!(self.0.stdin.as_mut().unwrap(), "{command}").unwrap();
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim().parse().unwrap()
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn cpu_us(servers: &[Redis]) -> f64 {
    servers.iter().map(|redis| redis.number("used_cpu_sys") + redis.number("used_cpu_user")).sum::<f64>()
        * 1e6
}

/// How many receipts there are, and the bytes of each.
fn receipts_in(servers: &[Redis]) -> (usize, u64) {
    let names = |redis: &Redis| redis.get::<Vec<String>>("KEYS *:receipt=*");
    let size = |name: &String| servers[0].get::<u64>(&format!("MEMORY USAGE {name}"));
    let largest = names(&servers[0]).iter().take(100).map(size).max();
    (servers.iter().map(|redis| names(redis).len()).sum(), largest.unwrap_or(0))
}

pub fn receipts() {
    table(
        "Redis's CPU for a decision: 100,000 keys, 256 callers",
        "limit | store | last release, µs | now, µs | ratio | receipts | bytes each, at most",
    );
    for (quota, is_cluster) in [(MONTH, false), (MONTH, true), ("1000000/min", false), ("1000000/min", true)]
    {
        let mut sides = PROGRAMS.map(|program| {
            let servers = if is_cluster { Cluster::start(false).nodes } else { vec![Redis::start()] };
            let mut contender = Contender::start(program, quota, servers.iter().map(Redis::url));
            contender.run(&format!("visit {KEYS}"));
            contender.run("catch-up");
            (contender, servers)
        });
        let mut round = || {
            let mut sums = [[0.0; 2]; 2];
            for _ in 0..TURNS {
                for ((contender, servers), [cpu, decisions]) in sides.iter_mut().zip(&mut sums) {
                    let before = cpu_us(servers);
                    *decisions += contender.run(&format!("load {KEYS} {TURN_MS}"));
                    *cpu += cpu_us(servers) - before;
                }
            }
            sums.map(|[cpu, decisions]| cpu / decisions)
        };
        let [released, now, ratio] = medians(&[(); ROUNDS].map(|()| round()));
        let store = if is_cluster { "Cluster" } else { "one server" };
        let (count, bytes) = receipts_in(&sides[1].1);
        println!(
            "| {quota} | {store} | {released:.1} | {now:.1} | {ratio:.2} | {} | {bytes} |",
            grouped(count as f64)
        );
    }
}

pub fn catch_up() {
    let time = |program| {
        let redis = Redis::start();
        let relay = Relay::start(redis.port, Fault::Down);
        let mut contender = Contender::start(program, MONTH, [relay.url()]);
        assert_eq!(contender.run(&format!("visit {KEYS}")), f64::from(KEYS));
        relay.set(Fault::None);
        contender.run("catch-up") / 1000.0
    };
    let [released, now, ratio] = medians(&[(); ROUNDS].map(|()| PROGRAMS.map(time)));
    table("Catching up on 100,000 monthly keys", "last release, s | now, s | ratio");
    println!("| {released:.2} | {now:.2} | {ratio:.2} |");
}

/// The medians of each side's figure, and of their ratio.
fn medians(rounds: &[[f64; 2]]) -> [f64; 3] {
    let figures: [fn(&[f64; 2]) -> f64; 3] =
        [|round| round[0], |round| round[1], |round| round[1] / round[0]];
    figures.map(|figure| quantile(&mut Vec::from_iter(rounds.iter().map(figure)), 0.5))
}
