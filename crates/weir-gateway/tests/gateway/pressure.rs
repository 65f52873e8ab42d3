//! A gateway whose log is not read, or whose files run short.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weir_tests::{
    PATIENCE, Process, Redis, until,
    web::{Site, admitted},
};

use super::{Gateway, file, folder_with, limit, mirror, store, weir};

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_nobody_reads_holds_up_neither_requests_nor_a_stop() {
    // Each request logs a line of 4 kB, so that the pipe is soon full.
    let rest = format!("[[limit]]\nname = '{}'\nrate = '0/day'\nmode = 'shadow'", "x".repeat(4000));
    let folder = folder_with(&[("weir.toml", &file(mirror().await.0, &rest))]);
    let mut child =
        weir().current_dir(&folder).args(["serve", "weir.toml"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let line = log.by_ref().map(Result::unwrap).find(|line| line.contains("listening")).unwrap();
    let address = line.split(' ').find_map(|word| word.strip_prefix("address=")).unwrap().parse().unwrap();

    let served = tokio::time::timeout(PATIENCE, admitted(&[Site::new(address)], 2000)).await;
    Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().unwrap();
    until("it exits", async || child.try_wait().unwrap().is_some()).await;
    assert!(child.wait().unwrap().success());
    assert_eq!(served, Ok(2000));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_line_that_comes_with_every_request_is_capped() {
    let rest = format!("admin = '127.0.0.1:0'{}mode = 'shadow'", limit("0/day"));
    let mut gateway = Gateway::start(mirror().await.0, &rest);
    let (admin, sites) =
        (Site::new(gateway.process.address_after("serving /metrics")), [gateway.site.clone()]);
    until("lines are left out", async || {
        admitted(&sites, 500).await;
        !admin.get("/metrics").await.body.contains("weir_log_lines_capped_total 0\n")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn more_clients_than_files_are_all_served_and_a_reload_still_applies() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let text = |rate: &str| file(upstream, &format!("{}on_failure = 'closed'{}", store(&redis), limit(rate)));
    // The first lowers only the soft limit, which the gateway raises again.
    for (flags, waits) in [("-Sn", false), ("-n", true)] {
        let folder = folder_with(&[("weir.toml", &text("9000/day"))]);
        let script = format!("ulimit {flags} 256 && exec \"$0\" serve weir.toml");
        let mut process = Process::spawn(Command::new("sh").current_dir(&folder).args([
            "-c",
            &script,
            env!("CARGO_BIN_EXE_weir"),
        ]));
        let gateway = Gateway { site: Site::new(process.address_after("listening")), process, folder };

        let streams = join_all((0..400).map(|_| TcpStream::connect(gateway.site.address))).await;
        fs::write(gateway.path("weir.toml"), text("8000/day")).unwrap();
        gateway.logs("reloaded", 1).await;
        let ask = async |mut stream: TcpStream| {
            let mut reply = String::new();
            stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").await.unwrap();
            stream.read_to_string(&mut reply).await.unwrap();
            assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("ratelimit-limit: 8000"), "{reply}");
        };
        join_all(streams.into_iter().map(|stream| ask(stream.unwrap()))).await;
        assert_eq!(gateway.process.output().contains("limit on open files"), waits);
    }
}

#[tokio::test]
async fn a_reload_that_failed_for_a_reason_outside_the_file_is_tried_again() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let gateway = Gateway::start(upstream, &store(&redis));
    fs::write(gateway.path("weir.toml"), file(upstream, &(store(&redis) + "password_file = 'secret'")))
        .unwrap();
    gateway.logs("cannot reload", 1).await;
    fs::write(gateway.path("secret"), "").unwrap();
    gateway.logs("reloaded", 1).await;
}
