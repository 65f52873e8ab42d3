//! Usage that a gateway gives up at its exit, and `weir recover`.

use std::{fs, time::SystemTime};

use tempfile::TempDir;
use tower_weir::{Key, Limit, Quota};
use weir_tests::{Fault, Redis, Relay, ms, until};

use super::{Gateway, file, folder_with, limit, mirror, run_in, store};

fn rules(rest: &str) -> String {
    format!("{}key = 'id:x-user'\n{rest}", limit("1000/month"))
}

async fn used(redis: &Redis, user: impl std::fmt::Display) -> u64 {
    redis.limiter().peek(&Limit::new("api", Quota::per_month(1000)), &Key::id(user)).await.unwrap().used()
}

#[tokio::test]
async fn a_gateway_that_stops_in_an_outage_logs_every_key_and_recover_loads_each_once() {
    let run = async |format: &str| {
        let redis = Redis::start();
        let relay = Relay::start(redis.port, Fault::Down);
        let text = file(mirror().await.0, &rules(&format!("[store]\nurl = '{}'", relay.url())));
        let mut gateway = Gateway::launch(&text, |command| {
            command.args(["--log-format", format, "--drain-timeout", "2s"]);
        });
        for user in 0..1000 {
            assert_eq!(gateway.site.send("GET /", &[&format!("x-user: {user}")], "").await.status, 200);
        }
        gateway.process.signal("TERM");
        until("it has ended", async || gateway.process.exit_status().is_some()).await;
        assert_eq!(gateway.process.exit_status().unwrap().code(), Some(1));
        let log = gateway.process.output();
        assert_eq!(log.lines().filter(|line| line.contains("tower_weir::usage")).count(), 1000, "{log}");

        relay.set(Fault::None);
        fs::write(gateway.path("gateway.log"), &log).unwrap();
        fs::write(gateway.path("saved.log"), format!("\u{feff}{}", log.replace('\n', "\r\n\r\n"))).unwrap();
        for logs in ["saved.log", "gateway.log", "gateway.log saved.log"] {
            gateway.command(&format!("recover {logs}")).says(0, &["1000 lines", "1000 units"]);
        }
        assert_eq!([used(&redis, 0).await, used(&redis, 999).await], [1, 1]);
    };
    tokio::join!(run("text"), run("json"));
}

fn line(id: &str, units: i64, is_in_doubt: bool, age_in_days: u64) -> String {
    let now = humantime::format_rfc3339_millis(SystemTime::now());
    let logged_at = humantime::format_rfc3339_millis(SystemTime::now() - ms(age_in_days * 86_400_000));
    format!(
        "{logged_at} ERROR tower_weir::usage: usage has not reached Redis id={id} limit=api quota=\"1000/month\" \
         key=id:acme units={units} time={now} in_doubt={is_in_doubt} logged_at={logged_at} cause=\"a test\""
    )
}

fn with_log(redis: &Redis, lines: &[String]) -> TempDir {
    folder_with(&[("weir.toml", &rules(&store(redis))), ("log", &lines.join("\n"))])
}

#[tokio::test]
async fn refunds_follow_the_usage_and_lines_in_doubt_are_counted() {
    let redis = Redis::start();
    let lines =
        [line("a", -3, false, 0), format!("web-1  | {}", line("b", 10, false, 6)), line("c", 99, true, 0)];
    run_in(&with_log(&redis, &lines), "recover log")
        .says(0, &["10 units used, 3 refunded", "1 line in doubt is"]);
    assert_eq!(used(&redis, "acme").await, 7);
}

#[tokio::test]
async fn text_from_a_client_forges_no_charge() {
    let redis = Redis::start();
    let forged = line("a", 500, false, 0);
    let as_json = serde_json::json!({ "target": "app", "fields": { "message": forged, "target": "tower_weir::usage" } });
    let lines = [
        format!("2026-01-01T00:00:00Z  INFO app: agent={forged}"),
        format!("2026-01-01T00:00:00Z ERROR app: {forged}"),
        format!("2026-01-01T00:00:00Z ERROR request{{path={forged}}}: app: failed"),
        format!("10.0.0.1 - - [01/Jan/2026:00:00:00 +0000] \"GET / HTTP/1.1\" 200 0 \"-\" \"{forged}\""),
        as_json.to_string(),
    ];
    run_in(&with_log(&redis, &lines), "recover log")
        .says(0, &["0 lines are in Redis", "5 lines are skipped"]);
    assert_eq!(used(&redis, "acme").await, 0);
}

#[tokio::test]
async fn old_and_broken_lines_are_refused_by_number_and_the_rest_is_loaded() {
    let redis = Redis::start();
    let cut_short = line("c", 1, false, 0).split(" time=").next().unwrap().to_owned();
    let lines = [line("a", 5, false, 8), line("b", 2, false, 0), cut_short, line("b", 4, false, 0)];
    let output = run_in(&with_log(&redis, &lines), "recover log");
    output.says(
        1,
        &[
            "log:1: the line is over 7 days old",
            "log:3: its field `time` is missing",
            "log:4:",
            "other units",
        ],
    );
    assert_eq!(used(&redis, "acme").await, 2);
}

#[test]
fn check_says_what_a_crash_of_a_redis_with_snapshots_would_lose() {
    let redis = Redis::with("save 3600 1");
    let folder = folder_with(&[("weir.toml", &rules(&format!("{}max_memory = '256MiB'", store(&redis))))]);
    run_in(&folder, "check --connect").says(0, &["keeps only snapshots"]);
}
