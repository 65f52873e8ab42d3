//! `weir check`, with and without `--connect`.

use std::fs;

use weir_tests::{Cluster, Redis, Sentinels, Twemproxy, free_port};

use super::{Output, limit, weir};

#[track_caller]
fn check(text: &str, flags: &[&str], code: i32, words: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let output = Output::of(weir().arg("check").arg(file.path()).args(flags));
    output.says(code, words);
    assert!(!output.out.contains("hunter2") && !output.err.contains("hunter2"), "{output:?}");
}

#[track_caller]
fn connect(store: &str, code: i32, words: &[&str]) {
    let text = format!("[store]\n{store}\ntimeout = '2s'{}algorithm = 'sliding-log'", limit("5/s"));
    check(&text, &["--connect"], code, words);
}

fn url(url: String) -> String {
    format!("url = '{url}'")
}

#[test]
fn warnings_and_notes_are_printed_and_are_no_failure() {
    check("", &[], 0, &["warning: ", "nothing is limited"]);
    check(&(limit("1/s") + "paths = '/api/'"), &[], 0, &["note: ", "/api/{*rest}"]);
    check(&limit("1/s"), &["--connect"], 0, &["nothing to connect to"]);
}

#[test]
fn a_good_store_is_described_and_left_as_it_was() {
    let redis = Redis::with("maxmemory 100mb\nmaxmemory-policy allkeys-lru");
    let words =
        ["topology: standalone", "version: ", "ACL: ", "sliding-log", "clock: Redis's TIME", "round trip: "];
    connect(&url(redis.url()), 0, &words);
    connect(&url(redis.url()), 0, &["eviction policy: allkeys-lru", "warning: ", "noeviction"]);
    assert!(redis.keys().iter().all(|key| key.ends_with(":weir-probe:sw1000")), "{:?}", redis.keys());
}

#[test]
fn each_topology_is_recognised() {
    let (cluster, node, primary) = (Cluster::start(false), Cluster::of_one_node(""), Redis::start());
    let sentinel = Sentinels::watch(free_port(), primary.port, "");
    connect(&url(cluster.nodes[0].url()), 0, &["topology: Cluster"]);
    connect(&url(node.url()), 0, &["topology: one endpoint with shards behind it"]);
    connect(
        &format!("sentinel = {{ master = 'main', urls = '{}' }}", sentinel.url()),
        0,
        &["topology: Sentinel"],
    );
}

#[test]
fn a_store_that_would_not_enforce_exits_1_with_the_fix() {
    connect(&format!("url = 'redis://:hunter2@127.0.0.1:{}'", free_port()), 1, &["check the address"]);
    let cases = [
        ("requirepass other".to_owned(), "check the username and password"),
        ("user default on nopass ~* +@all -lrange".to_owned(), "check the user's ACL"),
        ("user default on nopass ~* +@all -time".to_owned(), "clock = \"system\""),
        (format!("replicaof 127.0.0.1 {}", free_port()), "connect to the primary"),
        ("maxmemory 1".to_owned(), "raise maxmemory"),
    ];
    for (config, fix) in cases {
        connect(&url(Redis::with(&config).url()), 1, &["limits would not be enforced", fix]);
    }
}

#[test]
fn a_proxy_with_shards_is_recognised_and_must_route_by_hash_tag() {
    let (tagged, untagged) = (Twemproxy::start(), Twemproxy::with(""));
    connect(&url(tagged.url()), 0, &["shards behind it"]);
    connect(&(url(tagged.url()) + "\nsharded = true"), 0, &["shards behind it"]);
    connect(&url(untagged.url()), 1, &["hash_tag"]);
}

#[test]
fn a_long_quota_on_a_redis_without_persistence_gets_a_warning() {
    let warns = |redis: &Redis, rate: &str| {
        let folder = super::folder_with(&[("weir.toml", &(super::store(redis) + &limit(rate)))]);
        super::run_in(&folder, "check --connect").out.contains("no persistence")
    };
    let (bare, hidden) = (Redis::start(), Redis::with("rename-command CONFIG \"\""));
    assert!(warns(&bare, "5/day") && warns(&bare, "5/month") && !warns(&bare, "5/h"));
    assert!(
        ![Redis::durable(), Redis::with("save 60 1"), hidden].iter().any(|redis| warns(redis, "5/month"))
    );
}
