//! Four workers that call nginx through `ThrottleLayer`, with the same rate on both sides.

use std::{
    process::{Command, Stdio},
    time::Instant,
};

use weir_tests::{Nginx, Redis};

use crate::load::table;

pub fn run() {
    const SECONDS: u32 = 10;
    table(
        "Four processes, with a burst of 2 here and 5 at nginx",
        "rate | calls | refused | share of the rate",
    );
    for rate in [20, 100] {
        let (redis, nginx, calls) = (Redis::start(), Nginx::limiting(rate, 5), rate * SECONDS);
        let worker = std::env::current_exe().unwrap().with_file_name("worker");
        let arguments = [
            format!("http://127.0.0.1:{}/", nginx.port),
            (calls / 4).to_string(),
            format!("{rate}/s burst 2"),
        ];
        let start = Instant::now();
        let workers = [(); 4].map(|()| {
            Command::new(&worker)
                .args(&arguments)
                .env("REDIS_URL", redis.url())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        });
        let output = workers
            .map(|worker| String::from_utf8(worker.wait_with_output().unwrap().stdout).unwrap())
            .concat();
        let share = f64::from(calls - 2) / start.elapsed().as_secs_f64() / f64::from(rate);
        assert_eq!(output.lines().count(), calls as usize);
        println!(
            "| {rate}/s | {calls} | {} | {:.1}% |",
            output.matches("429 Too Many").count(),
            100.0 * share
        );
    }
}
