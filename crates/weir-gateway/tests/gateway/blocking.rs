//! What `weir block` and `weir override` report is in force, and what could not be is refused.

use std::fs;

use weir_tests::{Redis, until};

use super::{Gateway, file, folder_with, limit, mirror, run_in, store};

const BY_TENANT: &str = "key = 'id:x-tenant'\n";

async fn status(gateway: &Gateway) -> u16 {
    gateway.site.send("/", &["x-tenant: acme"], ()).await.status
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_outlasts_overrides_and_reloads_on_any_kind_of_limit() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let text = |rate: &str, rest: &str| format!("{}{}{BY_TENANT}{rest}", store(&redis), limit(rate));
    let gateway = Gateway::start(upstream, &text("900/h", "lease = true"));
    gateway.command("block api acme --for 1h").says(0, &["blocked for"]);
    until("it is blocked", async || status(&gateway).await == 429).await;
    let changes = [
        ("9/min burst 20", ""),
        ("9/month in Asia/Tokyo", ""),
        ("unlimited", ""),
        ("9/h", "scope = 'instance'"),
    ];
    for (reloads, (rate, rest)) in (1..).zip(changes) {
        fs::write(gateway.path("weir.toml"), file(upstream, &text(rate, rest))).unwrap();
        gateway.logs("reloaded", reloads).await;
        let reply = gateway.site.send("/", &["x-tenant: acme"], ()).await;
        assert!(
            reply.status == 429 && reply.header("retry-after").parse::<u32>().unwrap() > 3000,
            "{reply:?}"
        );
        for line in ["inspect api acme", "top", "overrides"] {
            gateway.command(line).says(0, &["id:acme", "blocked for"]);
        }
    }
    gateway.command("override api acme --rate 50/s").says(0, &["stays blocked"]);
    assert_eq!(status(&gateway).await, 429);
    gateway.command("reset api acme").says(0, &["unblocked"]);
    until("it is lifted", async || status(&gateway).await == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_that_was_lifted_under_another_period_does_not_come_back() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let text = |rate: &str| format!("{}{}{BY_TENANT}", store(&redis), limit(rate));
    let gateway = Gateway::start(upstream, &text("9/h"));
    gateway.command("block api acme --for 1h").says(0, &["blocked for"]);
    run_in(&folder_with(&[("weir.toml", &text("9/min"))]), "reset api acme").says(0, &[": reset"]);
    until("it is lifted", async || status(&gateway).await == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_the_minimal_acl_the_counter_is_blocked_and_the_command_says_so() {
    let redis = Redis::with("user default on nopass ~* +@all -@hash");
    let free = "[[limit]]\nname = 'free'\nrate = 'unlimited'\n";
    let gateway =
        Gateway::start(mirror().await.0, &format!("{}{}{BY_TENANT}{free}", store(&redis), limit("9/h")));
    gateway
        .command("block api acme --for 1h")
        .says(0, &["blocked for", "only the key's present counter", "+hset"]);
    assert_eq!(status(&gateway).await, 429);
    gateway.command("block free 127.0.0.1 --for 1h").says(1, &["unlimited", "+hset"]);
    gateway.command("reset api acme").says(0, &[": reset"]);
    assert_eq!(status(&gateway).await, 200);
}

#[test]
fn a_command_that_would_have_no_effect_exits_1_and_stores_nothing() {
    let redis = Redis::start();
    let named = |name: &str, rest: &str| limit("9/h").replace("api", name) + rest;
    let text = [
        "upstream = 'http://127.0.0.1:1'\nexempt.ips = ['192.0.2.0/24', '2001:db8::1']".to_owned(),
        store(&redis),
        named("api", ""),
        named("tenant", BY_TENANT),
        named("off", "mode = 'off'"),
        named("trial", "mode = 'shadow'"),
        named("office", "when.ips = '10.0.0.0/8'\nreplaces = 'api'"),
        named("site", "key = 'host'\nhosts = 'a.example'"),
    ];
    let folder = folder_with(&[("weir.toml", &text.concat())]);
    for (line, reason) in [
        ("block tenant id:acme --for 1h", "--stored 'id:id%3Aacme'"),
        ("block api ip:203.0.113.7 --for 1h", "add --stored"),
        ("block tenant gold_* --for 1h", "a pattern"),
        ("block tenant 203.0.113.0/24 --for 1h", "a network"),
        ("block off 203.0.113.7 --for 1h", "it is off"),
        ("block trial 203.0.113.7 --for 1h", "in shadow"),
        ("block api 192.0.2.9 --for 1h", "is exempt"),
        ("block api 2001:db8::1 --for 1h", "is exempt"),
        ("block api --stored ip:192.0.2.9 --for 1h", "is exempt"),
        ("block api --stored ip:2001:db8:1::1 --for 1h", "is counted as ip:2001:db8:1::/64"),
        ("block api --stored id:acme --for 1h", "another kind"),
        ("block office 203.0.113.7 --for 1h", "a client in 10.0.0.0/8"),
        ("block api 10.0.0.1 --for 1h", "\"office\" replaces it there"),
        ("block site b.example --for 1h", "needs the host a.example"),
        ("block site https://a.example --for 1h", "one plain value"),
        ("block tenant a%40b --for 1h", "percent-encoded"),
        ("override off 203.0.113.7 --rate 5/h", "it is off"),
        ("override api 192.0.2.9 --rate 5/h", "is exempt"),
        ("override api 203.0.113.7 --rate 1000/M", "\"min\""),
    ] {
        run_in(&folder, line).says(1, &[reason]);
    }
    run_in(&folder, "block tenant --stord --for 1h").says(2, &["--stored"]);
    run_in(&folder, "block api 203.0.113.7 --for 1M").says(2, &["\"min\""]);
    assert_eq!(redis.keys(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_with_a_dead_rule_keeps_the_old_ones_and_explain_agrees_with_them() {
    let (upstream, rest) = (mirror().await.0, limit("0/h") + "paths = '/a'\nmethods = 'DELETE'\n");
    let gateway = Gateway::start(upstream, &rest);
    gateway.command("explain POST /a?_method=DELETE").says(0, &["api: applies"]);
    let by_route = rest.replace("paths = '/a'", "key = 'route'");
    for (dead, reason) in
        [(rest.clone() + "[exempt]\npaths = '/{any}'", "is exempt"), (by_route, "no router")]
    {
        fs::write(gateway.path("weir.toml"), file(upstream, &dead)).unwrap();
        gateway.logs(reason, 1).await;
        assert_eq!(gateway.site.get("POST /a?_method=DELETE").await.status, 429);
    }
}
