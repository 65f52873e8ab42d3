//! The rules file, the flags, the routes and the metrics of the first release, which must keep working.

use std::process::Command;

use weir_tests::{Process, Redis, free_port, until, web::Site};

use super::weir;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/released/weir.toml");

const METRICS: [&str; 10] = [
    r#"weir_decisions_total{limit="default",mode="enforce",outcome="allowed"} 5"#,
    r#"weir_decisions_total{limit="default",mode="enforce",outcome="denied"} 3"#,
    r#"weir_decisions_total{limit="default",mode="enforce",outcome="failed_open"} 4"#,
    r#"weir_decisions_total{limit="export",mode="shadow",outcome="allowed"} 1"#,
    r#"weir_store_errors_total{kind="connection"} 4"#,
    r#"weir_breaker_open{server="127.0.0.1:"#,
    r#"weir_redis_call_seconds_bucket{le="0.25"}"#,
    r#"weir_redis_batch_size_bucket{le="1"}"#,
    r#"weir_upstream_errors_total{status="502"} 9"#,
    r#"weir_reloads_total{result="ok"} 1"#,
];

#[tokio::test(flavor = "multi_thread")]
async fn the_released_file_commands_and_metrics_work() {
    let mut redis = Redis::with("requirepass secret");
    // Nothing listens upstream, so an admitted request gets 502.
    let (upstream, url) = (format!("http://127.0.0.1:{}", free_port()), redis.url());
    let command = |arguments: &[&str]| -> Command {
        let mut command = weir();
        command.args(arguments).envs([
            ("UPSTREAM", &*upstream),
            ("REDIS_URL", &url),
            ("REDIS_PASSWORD", "secret"),
        ]);
        command
    };
    let prints = |arguments: &[&str], words: &str| {
        let output = command(arguments).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(words), "{arguments:?}: {output:?}");
    };

    let mut gateway =
        Process::spawn(&mut command(&["serve", FILE, "--log-format", "json", "--drain-timeout", "5s"]));
    let site = Site::new(gateway.address_after("listening"));
    let admin = Site::new(gateway.address_after("/metrics"));
    for (key, statuses) in [("any", [502, 502, 429, 429]), ("partner", [502, 502, 502, 429])] {
        for (n, status) in statuses.into_iter().enumerate() {
            let path = if (key, n) == ("any", 0) { "/projects/1/export" } else { "/" };
            assert_eq!(site.send(path, &[&format!("x-api-key: {key}")], ()).await.status, status);
        }
    }
    prints(&["check", FILE], "ok");
    prints(&["explain", FILE, "POST", "/login"], "login: applies");
    prints(&["inspect", FILE, "default", "partner"], "0 of 3 remaining");
    prints(&["reset", FILE, "default", "partner"], "reset");
    prints(&["inspect", FILE, "default", "partner"], "3 of 3 remaining");
    prints(&["inspect", FILE, "counter"], "10 of 10 remaining");
    prints(&["inspect", FILE, "default", "-hyphen"], "2 of 2 remaining");
    prints(&["--help"], "--listen");

    redis.process.kill();
    for _ in 0..4 {
        assert_eq!(site.get("/").await.status, 502);
    }
    gateway.signal("HUP");
    until("it has reloaded", async || gateway.output().contains("reloaded")).await;
    assert_eq!(admin.get("/healthz").await.status, 200);
    let metrics = admin.get("/metrics").await.body;
    for line in METRICS {
        assert!(metrics.contains(line), "{line} is not in\n{metrics}");
    }
}
