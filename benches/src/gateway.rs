//! The gateway beside nginx, under wrk. The upstream is another nginx that answers from memory.

use std::{fs, path::Path, process::Command};

use weir_tests::{Nginx, Process, Redis, free_port};

use crate::load::{grouped, quantile, table};

/// Many and short, as the machine's speed drifts within seconds.
pub const ROUNDS: usize = 31;

pub fn program() -> Command {
    beside("weir")
}

/// A program that `benches/run` has built beside this one.
pub fn beside(name: &str) -> Command {
    Command::new(std::env::current_exe().unwrap().with_file_name(name))
}

/// Starts the gateway, and gives the proxy's port.
pub fn weir(folder: &Path, upstream: u16, rest: &str) -> (Process, u16) {
    start(program(), folder, upstream, rest)
}

/// Does the same with any `program` that takes the gateway's rules file.
pub fn start(mut program: Command, folder: &Path, upstream: u16, rest: &str) -> (Process, u16) {
    let port = free_port();
    let file = folder.join(format!("{port}.toml"));
    fs::write(
        &file,
        format!("listen = '127.0.0.1:{port}'\nupstream = 'http://127.0.0.1:{upstream}'\n{rest}"),
    )
    .unwrap();
    let mut process = Process::spawn(program.arg("serve").arg(file));
    process.address_after("listening");
    (process, port)
}

/// Requests a second, p50 and p99 in ms, and how many requests got a 2xx and how many did not.
pub fn wrk(port: u16, seconds: u32) -> [f64; 5] {
    let url = format!("http://127.0.0.1:{port}/check");
    // With this path and these headers, the request is also a forward-auth call.
    let headers = ["-HX-Forwarded-Method: GET", "-HX-Forwarded-Uri: /", "-HAuthorization: Bearer key"];
    let arguments =
        ["-t1", "-c100", "--latency", &format!("-d{seconds}s"), headers[0], headers[1], headers[2], &url];
    let report = String::from_utf8(Command::new("wrk").args(arguments).output().unwrap().stdout).unwrap();
    assert!(!report.contains("Socket errors"), "{report}");
    let after = |label: &str| report.lines().find_map(|line| Some(line.trim().strip_prefix(label)?.trim()));
    let milliseconds = |label| {
        let (number, unit) =
            after(label).map(|time| time.split_at(time.find(char::is_alphabetic).unwrap())).unwrap();
        number.parse::<f64>().unwrap()
            * [("us", 1e-3), ("ms", 1.0), ("s", 1e3)].iter().find(|(name, _)| *name == unit).unwrap().1
    };
    let total: f64 =
        report.lines().find_map(|line| line.split_once(" requests in")).unwrap().0.trim().parse().unwrap();
    let refused = after("Non-2xx or 3xx responses:").map_or(0.0, |count| count.parse().unwrap());
    [
        after("Requests/sec:").unwrap().parse().unwrap(),
        milliseconds("50%"),
        milliseconds("99%"),
        total - refused,
        refused,
    ]
}

/// An nginx that proxies with `limit_req`, and sets the headers that the gateway does.
pub fn nginx_with_limit(upstream: &Nginx) -> Nginx {
    Nginx::start(
        "auto",
        &format!(
            "limit_req_zone $binary_remote_addr zone=api:1m rate=1000000r/s;\n\
             upstream app {{ server 127.0.0.1:{}; keepalive 128; keepalive_requests 1000000000; }}",
            upstream.port
        ),
        "limit_req zone=api burst=1000000 nodelay; proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';\n\
         proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Proto $scheme;\n\
         proxy_set_header X-Forwarded-Host $host;",
    )
}

pub fn run() {
    let (folder, redis) = (tempfile::tempdir().unwrap(), Redis::start());
    let upstream = Nginx::start("1", "", "return 200 'hello';");
    let nginx = nginx_with_limit(&upstream);
    let store = format!("[store]\nurl = '{}'\non_failure = 'closed'\n", redis.url());
    let limit = |rate: &str| format!("[[limit]]\nname = '{rate}'\nrate = '{rate}'\n");
    let start = |rest: String| weir(folder.path(), upstream.port, &rest);
    let gateways =
        [String::new(), limit("1000000000/min"), store.clone() + &limit("1000000000/min")].map(start);

    let ports = [gateways[0].1, gateways[1].1, gateways[2].1, nginx.port];
    let rounds: Vec<_> = (0..ROUNDS).map(|_| ports.map(|port| wrk(port, 1))).collect();
    assert!(rounds.iter().flatten().all(|figures| figures[4] == 0.0), "some requests were refused");
    let median = |proxy: usize, field: usize| {
        quantile(&mut Vec::from_iter(rounds.iter().map(|round| round[proxy][field])), 0.5)
    };
    table(
        "100 connections, one busy key",
        "proxy | requests/s | p50 ms | p99 ms | of weir with no limit | of nginx",
    );
    for (n, name) in
        ["weir, no limit", "weir, memory limit", "weir, Redis limit", "nginx, `limit_req`"].iter().enumerate()
    {
        let [own, other] = [0, 3].map(|reference| {
            let ratios = rounds.iter().map(|round| round[n][0] / round[reference][0]);
            100.0 * quantile(&mut Vec::from_iter(ratios), 0.5)
        });
        println!(
            "| {name} | {} | {:.2} | {:.2} | {own:.0}% | {other:.0}% |",
            grouped(median(n, 0)),
            median(n, 1),
            median(n, 2)
        );
    }

    let strict = start(store + &limit("50/s"));
    let [.., admitted, refused] = wrk(strict.1, 10);
    table("50/s on one key for 10 s", "admitted | denied");
    println!("| {admitted} | {} |", grouped(refused));
}
