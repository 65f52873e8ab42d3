//! `weir replay` on long logs, `weir top` on a million keys, and `weir usage` on 100,000.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
    time::Instant,
};

use futures_util::future::join_all;
use tower_weir::{Key, Limit, Quota};
use weir_tests::{Process, Redis, ms, peak_memory};

use crate::{
    gateway::program,
    load::{ROUNDS, address, grouped, quantile, table},
};

/// Runs `weir`, and gives its seconds, its peak in MiB and its output.
fn watch(folder: &Path, arguments: &[&str]) -> (f64, f64, String) {
    let (start, mut peak) = (Instant::now(), 0);
    let mut process = Process::spawn(program().current_dir(folder).args(arguments));
    while process.exit_status().is_none() {
        peak = peak_memory(process.id()).unwrap_or(peak);
        std::thread::sleep(ms(2));
    }
    (start.elapsed().as_secs_f64(), peak as f64 / f64::from(1 << 20), process.output())
}

/// 10,000 clients send 200 requests a second, and a few of them send most.
fn write_log(path: &Path, is_json: bool, lines: u32) {
    const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0";
    let (mut log, mut rng) = (BufWriter::new(File::create(path).unwrap()), fastrand::Rng::with_seed(1));
    for line in 0..lines {
        let (client, second) = (address((rng.f64().powi(3) * 1e4) as u32), line / 200);
        let (hour, minute) = (second / 3600, second / 60 % 60);
        if is_json {
            let request = format!(
                r#""remote_ip":"{client}","proto":"HTTP/1.1","method":"GET","host":"a.example","uri":"/items/{line}","headers":{{"User-Agent":["{AGENT}"]}}"#
            );
            writeln!(log, r#"{{"level":"info","ts":{}.25,"request":{{{request}}},"size":512,"status":200}}"#, 1_760_000_000 + second)
        } else {
            let time = format!("10/Oct/2025:{hour:02}:{minute:02}:{:02} +0000", second % 60);
            writeln!(log, r#"{client} - - [{time}] "GET /items/{line} HTTP/1.1" 200 512 "https://a.example/" "{AGENT}""#)
        }
        .unwrap();
    }
}

pub fn replay() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("weir.toml"), "[[limit]]\nname = 'api'\nrate = '100/min'").unwrap();
    table("10,000 clients, one limit", "format | lines | lines/s | peak MiB");
    for (format, lines) in [("combined", 500_000), ("combined", 5_000_000), ("Caddy's JSON", 500_000)] {
        write_log(&folder.path().join("log"), format != "combined", lines);
        let runs = [(); ROUNDS].map(|()| watch(folder.path(), &["replay", "weir.toml", "log"]));
        assert!(runs.iter().all(|(.., output)| output.starts_with(&format!("{lines} requests"))));
        let rate = f64::from(lines) / quantile(&mut runs.each_ref().map(|run| run.0), 0.5);
        let peak = quantile(&mut runs.each_ref().map(|run| run.1), 0.5);
        println!("| {format} | {} | {} | {peak:.1} |", grouped(lines.into()), grouped(rate));
    }
    replay_long_lines(folder.path());
}

/// Lines with URLs of 60 kB, more of them than are ever held to be sorted.
fn replay_long_lines(folder: &Path) {
    let line = format!(
        "192.0.2.1 - - [10/Oct/2025:00:00:00 +0000] \"GET /{} HTTP/1.1\" 200 512\n",
        "a".repeat(60_000)
    );
    let mut log = File::create(folder.join("log")).unwrap();
    (0..33_000).for_each(|_| log.write_all(line.as_bytes()).unwrap());
    let (seconds, peak, output) = watch(folder, &["replay", "weir.toml", "log"]);
    assert!(output.starts_with("33000 requests"), "{output}");
    println!("| combined, URLs of 60 kB, once | 33,000 | {} | {peak:.1} |", grouped(33_000.0 / seconds));
}

pub async fn top() {
    let (folder, redis) = (tempfile::tempdir().unwrap(), Redis::start());
    let file = format!("[store]\nurl = '{}'\n[[limit]]\nname = 'api'\nrate = '100/day'", redis.url());
    fs::write(folder.path().join("weir.toml"), file).unwrap();
    let (limiter, limit) = (redis.limiter(), Limit::new("api", Quota::per_day(100)));
    table("weir top", "keys | seconds | peak MiB | Redis calls | over 1 ms | longest ms | writes");
    for (from, to) in [(0, 100_000), (100_000, 1_000_000)] {
        for first in (from..to).step_by(1000) {
            let keys = Vec::from_iter((first..first + 1000).map(|client| Key::ip(address(client))));
            assert!(
                join_all(keys.iter().map(|key| limiter.check(&limit, key))).await.iter().all(Result::is_ok)
            );
        }
        let commands =
            ["CONFIG SET slowlog-log-slower-than 1000", "CONFIG SET slowlog-max-len 100000", "SLOWLOG RESET"];
        commands.into_iter().for_each(|command| redis.run(command));
        let counts = || {
            [(redis.script_calls() + redis.calls("scan")) as f64, redis.number("rdb_changes_since_last_save")]
        };
        let before = counts();
        let (seconds, peak, output) = watch(folder.path(), &["top", "weir.toml"]);
        assert!(output.contains(&format!(": {to} keys")), "{output}");

        let slow: Vec<Vec<redis::Value>> = redis.get("SLOWLOG GET 100000");
        let longest = slow.iter().map(|entry| redis::from_redis_value_ref::<u32>(&entry[2]).unwrap()).max();
        let [calls, writes] = [0, 1].map(|n| grouped(counts()[n] - before[n]));
        let longest =
            longest.map_or("under 1".to_owned(), |micros| format!("{:.1}", f64::from(micros) / 1e3));
        println!(
            "| {} | {seconds:.1} | {peak:.1} | {calls} | {} | {longest} | {writes} |",
            grouped(to.into()),
            slow.len()
        );
    }
}

pub async fn usage() {
    const KEYS: u32 = 100_000;
    let (folder, redis) = (tempfile::tempdir().unwrap(), Redis::start());
    let file = format!("[store]\nurl = '{}'\n[[limit]]\nname = 'api'\nrate = '100/month'", redis.url());
    fs::write(folder.path().join("weir.toml"), file).unwrap();
    let (limiter, limit) = (redis.limiter(), Limit::new("api", Quota::per_month(100)));
    for first in (0..KEYS).step_by(1000) {
        let keys = Vec::from_iter((first..first + 1000).map(|client| Key::ip(address(client))));
        assert!(join_all(keys.iter().map(|key| limiter.check(&limit, key))).await.iter().all(Result::is_ok));
    }

    // One caller makes a request every millisecond, for as long as the command or a pause lasts.
    let other = Limit::new("other", Quota::per_second(1_000_000));
    let latencies = async |is_over: &dyn Fn() -> bool| {
        let mut times = Vec::new();
        while !is_over() {
            let start = Instant::now();
            limiter.check(&other, &Key::global()).await.unwrap();
            times.push(start.elapsed().as_secs_f64() * 1e3);
            tokio::time::sleep(ms(1)).await;
        }
        [0.5, 0.99].map(|share| quantile(&mut times, share))
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let [alone_p50, alone_p99] = latencies(&|| start.elapsed() > ms(1000)).await;
        let path = folder.path().to_owned();
        let command = std::thread::spawn(move || watch(&path, &["usage", "weir.toml", "api", "--csv"]));
        let [p50, p99] = latencies(&|| command.is_finished()).await;
        let (seconds, peak, output) = command.join().unwrap();
        assert_eq!(output.lines().filter(|line| line.ends_with(",1,0,0")).count(), KEYS as usize);
        rounds.push([seconds, peak, p50, p99, alone_p50, alone_p99]);
    }
    table(
        "weir usage on 100,000 keys",
        "seconds | peak MiB | a request meanwhile, p50 ms | p99 | otherwise, p50 | p99",
    );
    let median = |column: usize| quantile(&mut Vec::from_iter(rounds.iter().map(|round| round[column])), 0.5);
    println!("| {} |", Vec::from_iter((0..6).map(|column| format!("{:.2}", median(column)))).join(" | "));
}
