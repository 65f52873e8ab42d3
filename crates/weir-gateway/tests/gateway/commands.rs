use std::{fs, net::TcpListener};

use weir_tests::{Redis, free_port, until};

use super::{Gateway, Output, limit, mirror, weir};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/weir.toml");

/// The exit code, and all that was printed.
fn run(arguments: &[&str]) -> (i32, String) {
    let variables = [("REDIS_URL", "redis://127.0.0.1:1"), ("PARTNER_KEY", "partner")];
    let Output { code, out, err } = Output::of(weir().args(arguments).envs(variables));
    (code, out + &err)
}

#[track_caller]
fn prints(arguments: &[&str], code: i32, words: &[&str]) {
    let (actual, text) = run(arguments);
    assert!(actual == code && words.iter().all(|word| text.contains(word)), "exit {actual}: {text}");
    assert!(!text.contains("hunter2") && !text.contains("panicked"), "{text}");
}

#[track_caller]
fn refuses(command: &str, text: &str, rest: &[&str], words: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    prints(&[&[command, file.path().to_str().unwrap()], rest].concat(), 1, words);
}

#[test]
fn the_sample_is_valid() {
    prints(&["check", SAMPLE], 0, &["ok, counting in Redis"]);
}

#[test]
fn help_and_version() {
    prints(&["--version"], 0, &[env!("CARGO_PKG_VERSION")]);
    prints(&["--help"], 0, &["demo", "serve", "check", "explain", "inspect", "reset"]);
    prints(&["reset", "--help"], 0, &["plain value"]);
    prints(&["srve"], 2, &["serve"]);
}

#[test]
fn explain_says_which_limits_apply_and_why() {
    let expected = "per-ip: applies: it covers every path (6000/min per ip, sliding-window)\n\
                    default: does not apply: \"login\" replaces it\n\
                    login: applies: the path matches /login (5/15min per ip, sliding-log)\n\
                    export: does not apply: it is for other paths\n\
                    exempt: clients in 192.0.2.0/24\n";
    assert_eq!(run(&["explain", SAMPLE, "post", "/login?next=/"]), (0, expected.to_owned()));
    prints(
        &["explain", SAMPLE, "POST", "/LOGIN/"],
        0,
        &["default: applies", "one reading of the request matches /login"],
    );
    prints(&["explain", SAMPLE, "GET", "/login"], 0, &["other methods"]);
    prints(&["explain", SAMPLE, "GET", "/healthz"], 0, &["exempt: the path"]);
    prints(&["explain", SAMPLE, "GET", "login"], 1, &["/users/1"]);
}

#[test]
fn bad_input_exits_1_with_a_plain_message() {
    prints(&["check", "absent.toml"], 1, &["absent.toml: cannot read"]);
    refuses("check", &limit("1,000/min"), &[], &[":4: rate", "1000/min"]);
    refuses("check", "listen = ':8080'", &[], &[":1: listen", "0.0.0.0:8080"]);
    refuses("check", "\nupstream = 'localhost:3000'", &[], &[":2: upstream", "http://"]);
    refuses("check", "upstream = 'http://127.0.0.1:99999'", &[], &["a port"]);
    refuses("check", "upstream = 'http://user:hunter2@127.0.0.1'", &[], &["password"]);
    refuses("check", "upstream = 'http://127.0.0.1/api'", &[], &["own path"]);
    refuses("check", "upstream = 'http://localhost:9090'\nadmin = '0.0.0.0:9090'", &[], &["own listener"]);
    refuses("check", "upstream_timeout = '60'", &[], &[":1: upstream_timeout", "unit"]);
    refuses("serve", &limit("1/s"), &[], &["`upstream` is missing"]);
    refuses("inspect", &limit("1/s"), &["api", "192.0.2.1"], &["memory"]);
    prints(&["inspect", SAMPLE, "logn", "192.0.2.1"], 1, &["did you mean \"login\""]);
    prints(&["reset", SAMPLE, "login", "hunter2"], 1, &["keyed by ip"]);
}

#[test]
fn a_taken_port_and_an_unreachable_redis_exit_1() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    refuses(
        "serve",
        &format!("listen = '{address}'\nupstream = 'http://127.0.0.1:1'"),
        &[],
        &["cannot listen on", &address],
    );
    prints(&["--listen", &address], 1, &["cannot listen on"]);
    let store = format!("[store]\nurl = 'redis://:hunter2@127.0.0.1:{}'{}", free_port(), limit("1/s"));
    for command in ["inspect", "reset"] {
        refuses(command, &store, &["api", "192.0.2.1"], &["Redis at 127.0.0.1", "refused"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn inspect_and_reset_reach_a_running_gateways_counters() {
    let redis = Redis::start();
    let rest = format!(
        "[store]\nurl = '{}'\ntimeout = '30s'{}key = 'query:key'\nblock_for = '1h'\noverrides = {{ hunter2 = '2/day' }}\n\
         [[limit]]\nname = 'pair'\nrate = '50/day'\nkey = ['ip', 'query:key']",
        redis.url(),
        limit("5/day")
    );
    let gateway = Gateway::start(mirror().await.0, &rest);
    let file = gateway.path("weir.toml");
    let file = file.to_str().unwrap();
    gateway.site.get("/").await;
    prints(&["inspect", file, "api", "127.0.0.1"], 0, &["ip:127.0.0.1: 4 of 5 remaining"]);
    for status in [200, 200, 429] {
        assert_eq!(gateway.site.get("/?key=hunter2").await.status, status);
    }
    prints(&["inspect", file, "api", "hunter2"], 0, &["0 of 2 remaining, blocked for"]);
    for _ in 0..2 {
        prints(&["inspect", file, "pair", "127.0.0.1", "hunter2"], 0, &["48 of 50 remaining, reset in"]);
    }
    prints(&["reset", file, "api", "hunter2"], 0, &["reset"]);
    until("the block is lifted", async || gateway.site.get("/?key=hunter2").await.status == 200).await;
}

#[test]
fn completions_know_the_commands_and_their_options() {
    for shell in ["bash", "zsh", "Fish"] {
        prints(&["completions", shell], 0, &["override", "drain-timeout"]);
    }
    prints(&["completions", "cmd"], 2, &["possible values", "bash"]);
}
