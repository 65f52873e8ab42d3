//! Things that happen to a running gateway, and must not switch its limits off.

use std::fs;

use axum::Router;
use weir_tests::{
    Fault, Redis, Relay, block_until, free_port, ms, until,
    web::{Site, serve},
};

use super::{Gateway, file, limit, mirror};

async fn with_admin(rest: &str) -> (Gateway, Site) {
    let admin = std::net::SocketAddr::from(([127, 0, 0, 1], free_port()));
    (Gateway::start(mirror().await.0, &format!("admin = '{admin}'\n{rest}")), Site::new(admin))
}

#[tokio::test(flavor = "multi_thread")]
async fn pauses_of_the_process_open_no_gate_and_start_no_outage() {
    let redis = Redis::start();
    // The delay makes sure that calls are in flight when a pause begins. Each request has a key of its
    // own, so that none is answered by a recent denial.
    let relay = Relay::start(redis.port, Fault::Delay(ms(10), ms(0)));
    let rest =
        format!("[store]\nurl = '{}'\ntimeout = '500ms'{}key = 'query:k'", relay.url(), limit("100/h"));
    let (gateway, admin) = with_admin(&rest).await;
    let caller = async |site: Site, id: u32| {
        for n in 0..100_000 {
            site.get(&format!("/?k={id}-{n}")).await;
        }
    };
    let callers = Vec::from_iter((0..16).map(|id| tokio::spawn(caller(gateway.site.clone(), id))));
    for pause in [400, 520, 600, 600, 700, 900, 1600] {
        let calls = redis.script_calls();
        until("Redis is being asked", async || redis.script_calls() > calls + 10).await;
        gateway.process.signal("STOP");
        tokio::time::sleep(ms(pause)).await;
        gateway.process.signal("CONT");
    }
    let calls = redis.script_calls();
    until("Redis is being asked", async || redis.script_calls() > calls + 10).await;
    callers.iter().for_each(tokio::task::JoinHandle::abort);

    let metrics = admin.get("/metrics").await.body;
    assert!(
        metrics.lines().filter(|line| line.contains("failed_open")).all(|line| line.ends_with(" 0")),
        "{metrics}"
    );
    assert!(metrics.contains("outcome=\"allowed\"") && !gateway.process.output().contains("unavailable"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotated_password_is_used_after_a_reload() {
    let (redis, upstream) = (Redis::with("user weir on >first ~* +@all"), mirror().await.0);
    let rest = |password: &str| {
        format!(
            "[store]\nurl = '{}'\nusername = 'weir'\npassword = '{password}'\ntimeout = '30s'{}",
            redis.url(),
            limit("9/h")
        )
    };
    let gateway = Gateway::start(upstream, &rest("first"));
    assert_eq!(gateway.site.get("/").await.header("ratelimit-remaining"), "8");
    redis.run("ACL SETUSER weir resetpass >second");
    fs::write(gateway.path("weir.toml"), file(upstream, &rest("second"))).unwrap();
    gateway.logs("reloaded", 1).await;
    redis.run("CLIENT KILL USER weir");
    until("Redis decides", async || gateway.site.get("/").await.header("ratelimit-remaining") == "7").await;
    assert!(!gateway.process.output().contains("needs a restart"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_that_leaves_no_limit_says_so() {
    let upstream = mirror().await.0;
    let gateway = Gateway::start(upstream, &limit("1/h"));
    fs::write(gateway.path("weir.toml"), file(upstream, "")).unwrap();
    gateway.logs("nothing is limited", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_gateways_own_counters_start_at_zero() {
    let (_gateway, admin) = with_admin(&limit("1/h")).await;
    let metrics = admin.get("/metrics").await.body;
    for series in [r#"weir_reloads_total{result="error"} 0"#, r#"weir_upstream_errors_total{status="502"} 0"#]
    {
        assert!(metrics.contains(series), "{metrics}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_waits_for_the_refunds_that_are_pending() {
    let redis = std::sync::Arc::new(Redis::start());
    let shared = redis.clone();
    // A full Redis refuses the refund, so it is still pending when the response has left.
    let upstream = serve(Router::new().fallback(async move || shared.run("CONFIG SET maxmemory 1"))).await;
    let store = format!("[store]\nurl = '{}'\ntimeout = '30s'", redis.url());
    let mut gateway = Gateway::start(upstream, &format!("{store}{}count_statuses = [401]", limit("5/h")));
    assert_eq!(gateway.site.get("/").await.header("ratelimit-remaining"), "4");
    gateway.process.signal("TERM");
    gateway.logs("stopping", 1).await;
    let calls = redis.script_calls();
    until("it has kept trying", async || redis.script_calls() > calls + 2).await;
    redis.run("CONFIG SET maxmemory 0");
    tokio::task::block_in_place(|| block_until("it has stopped", || gateway.process.exit_status().is_some()));
    let api = tower_weir::Limit::new("api", tower_weir::Quota::per_hour(5));
    assert_eq!(
        redis.limiter().peek(&api, &tower_weir::Key::ip([127, 0, 0, 1])).await.unwrap().remaining(),
        5
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_in_an_outage_waits_for_redis_or_logs_the_usage() {
    let (mut redis, upstream) = (Redis::start(), mirror().await.0);
    redis.process.kill();
    let rest = format!("[store]\nurl = '{}'\n{}", redis.url(), limit("10/month"));
    let mut fleet = [Gateway::start(upstream, &rest), Gateway::start(upstream, &rest)];
    for gateway in &fleet {
        assert_eq!(gateway.site.get("/").await.status, 200);
        gateway.process.signal("TERM");
        gateway.logs("some pending work", 1).await;
    }
    fleet[0].process.signal("TERM");
    fleet[0].logs("units=1", 1).await;
    redis.restart();
    tokio::task::block_in_place(|| {
        block_until("both have stopped", || {
            fleet.iter_mut().all(|gateway| gateway.process.exit_status().is_some())
        })
    });
    assert_eq!(
        fleet.each_mut().map(|gateway| gateway.process.exit_status().unwrap().code()),
        [Some(1), Some(0)]
    );
    let api = tower_weir::Limit::new("api", tower_weir::Quota::per_month(10));
    assert_eq!(redis.limiter().peek(&api, &tower_weir::Key::ip([127, 0, 0, 1])).await.unwrap().used(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_spent_month_and_a_block_hold_through_an_outage_at_each_frontend_of_a_fleet() {
    let (mut redis, upstream) = (Redis::start(), mirror().await.0);
    let rest = format!(
        "client_ip.trusted_proxies = '127.0.0.1'\n{}{}key = 'id:x-tenant'",
        super::store(&redis),
        limit("10/month")
    );
    let forward_auth = Gateway::launch(&format!("forward_auth = '127.0.0.1:0'\n{rest}"), |_| {});
    let fleet = [Gateway::start(upstream, &rest), Gateway::start(upstream, &rest), forward_auth];
    let admitted = async |tenant: &str, each: usize| {
        let (header, mut count) = (format!("x-tenant: {tenant}"), 0);
        for gateway in fleet.iter().cycle().take(3 * each) {
            count += usize::from(gateway.site.send("/envoy/", &[&header], ()).await.status == 200);
        }
        count
    };
    fleet[0].command("block api rogue --for 1h").says(0, &["blocked"]);
    assert_eq!([admitted("spent", 5).await, admitted("rogue", 1).await], [10, 0]);
    redis.process.kill();
    assert_eq!(
        [admitted("spent", 10).await, admitted("rogue", 10).await, admitted("honest", 3).await],
        [0, 0, 9]
    );
}
