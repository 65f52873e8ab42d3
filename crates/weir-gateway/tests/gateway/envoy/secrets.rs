//! Values that are stored only as hashes, and the counts that were stored under them in clear.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tower_weir::{Charge, Key, Limit, Limiter, Quota};
use weir_tests::{Cluster, Redis, patient, until};

use super::{ask, descriptor, post, service, yearly};
use crate::{Gateway, store};

fn start(store: &str) -> Gateway {
    let limit = yearly(10);
    let descriptors = format!(
        "- {{ key: authorization, {limit} }}\n- {{ key: auth, secret: false, {limit} }}\n\
         - {{ key: tenant, descriptors: [{{ key: pin, secret: true, {limit} }}, {{ key: pin, value: s3cret-vip, {limit} }}] }}\n\
         - {{ key: token, rate_limit: {{ unlimited: true }} }}"
    );
    service(&descriptors, store)
}

fn limit(name: &str) -> Limit {
    Limit::new(name, "10/365d fixed-window".parse().unwrap())
}

/// Charges a counter as a release that stored values in clear did.
async fn charge_in_clear(limiter: &Limiter, name: &str, values: &[&str], cost: u64) {
    let key = Key::tuple(values.iter().map(Key::id));
    limiter.check_all([Charge::new(&limit(name), &key).cost(cost)]).await.unwrap();
}

async fn remaining(service: &Gateway, entries: &str) -> u64 {
    ask(service, &[entries]).await.json()["statuses"][0]["limitRemaining"].as_u64().unwrap_or(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_never_reaches_redis() {
    let redis = Redis::with("slowlog-log-slower-than 0\nslowlog-max-len 100000");
    let service = start(&store(&redis));
    for entries in
        ["authorization=Bearer s3cret", "tenant=acme,pin=s3cret", "tenant=acme,pin=s3cret-vip", "auth=open"]
    {
        assert_eq!([remaining(&service, entries).await, remaining(&service, entries).await], [9, 8]);
    }
    let mut own = descriptor("pin=s3cret");
    own["limit"] = json!({ "requestsPerUnit": 5, "unit": "DAY" });
    assert_eq!(post(&service, json!({ "domain": "d", "descriptors": [own] })).await.status, 200);

    let commands = format!("{:?}", redis.get::<redis::Value>("SLOWLOG GET 100000"));
    assert!(commands.contains("id:open") && !commands.contains("acme") && !commands.contains("s3cret"));
    let top = service.command("top");
    assert!(top.out.matches(" s:").count() == 1 && !top.out.contains("s3cret"), "{top:?}");
    service.command("inspect d/tenant/pin acme s3cret").says(0, &["8 of 10 remaining"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_blocks_and_overrides_in_clear_are_taken_over_at_the_start() {
    let cluster = Cluster::start(false);
    let old = patient().redis(cluster.config()).unwrap();
    let (by_token, hour) = (limit("d/authorization"), Duration::from_secs(3600));
    charge_in_clear(&old, "d/tenant/pin", &["acme", "s3cret"], 4).await;
    old.block(&by_token, &Key::id("s3cret-blocked"), hour).await.unwrap();
    let unlimited = Limit::new("d/token", Quota::unlimited());
    tower_weir::internal::block_by_name(&old, &unlimited, &Key::id("s3cret"), hour).await.unwrap();
    charge_in_clear(&old, "d/authorization", &["s3cret-big"], 9).await;
    old.set_override(&by_token, &Key::id("s3cret-big"), Quota::per_day(50), Some(hour)).await.unwrap();
    charge_in_clear(&old, "d/authorization", &["s3cret-big"], 20).await;

    let service = start(&format!("[store]\nurl = '{}'\ntimeout = '30s'", cluster.nodes[0].url()));
    let has_secret = || cluster.nodes.iter().flat_map(Redis::keys).any(|key| key.contains("s3cret"));
    until("no key has a secret", async || !has_secret()).await;
    assert_eq!(remaining(&service, "tenant=acme,pin=s3cret").await, 5);
    assert_eq!(remaining(&service, "authorization=s3cret-big").await, 29);
    assert_eq!(ask(&service, &["authorization=s3cret-blocked"]).await.status, 429);
    assert_eq!(ask(&service, &["token=s3cret"]).await.status, 429);
    old.clear_override(&by_token, &Key::secret("s3cret-big")).await.unwrap();
    assert_eq!(old.peek(&by_token, &Key::secret("s3cret-big")).await.unwrap().used(), 9);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_scan_requests_take_them_over_and_nothing_is_counted_twice() {
    let redis = Redis::with("user default on nopass ~* +@all -scan");
    let (old, fleet) = (redis.limiter(), [(); 2].map(|()| start(&store(&redis))));
    for (left, at_the_old_instance) in [(5, 0), (0, 1)] {
        charge_in_clear(&old, "d/authorization", &["s3cret"], 1).await;
        join_all(fleet.iter().cycle().take(4).map(|service| remaining(service, "authorization=s3cret")))
            .await;
        assert_eq!(
            old.peek(&limit("d/authorization"), &Key::secret("s3cret")).await.unwrap().used(),
            10 - left
        );
        let in_clear = old.peek(&limit("d/authorization"), &Key::id("s3cret")).await.unwrap();
        assert_eq!(in_clear.used(), at_the_old_instance);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_is_hashed_unless_it_is_known_to_be_harmless() {
    let (redis, limit) = (Redis::with("slowlog-log-slower-than 0\nslowlog-max-len 100000"), yearly(10));
    let keys = ["key", "user_key", "auth_header", "PATH", "remote_address", "generic_key"];
    let descriptors = String::from_iter(keys.map(|key| format!("- {{ key: {key}, {limit} }}\n")));
    let service = service(&format!("{descriptors}- {{ key: PATH, value: /open, {limit} }}"), &store(&redis));
    let secrets = keys[..4].iter().map(|key| format!("{key}=s3cret"));
    for entries in
        secrets.chain(["remote_address=192.0.2.1", "generic_key=slow", "PATH=/open"].map(String::from))
    {
        assert_eq!(remaining(&service, &entries).await, 9);
    }
    let commands = format!("{:?}", redis.get::<redis::Value>("SLOWLOG GET 100000"));
    assert!(!commands.contains("s3cret"));
    service.command("top").says(0, &["id:192.0.2.1", "id:slow", "open"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_that_were_stored_partly_in_clear_are_taken_over() {
    let redis = Redis::start();
    for (pin, cost) in [("s3cret", 4), ("s3cret-vip", 6)] {
        let key = Key::tuple([Key::id("acme"), Key::secret(pin)]);
        redis.limiter().check_all([Charge::new(&limit("d/tenant/pin"), &key).cost(cost)]).await.unwrap();
    }
    let service = start(&store(&redis));
    until("no key has the tenant", async || !redis.keys().concat().contains("acme")).await;
    assert_eq!(remaining(&service, "tenant=acme,pin=s3cret").await, 5);
    assert_eq!(remaining(&service, "tenant=acme,pin=s3cret-vip").await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_keeps_its_count_when_the_file_comes_to_name_it() {
    let (redis, any) = (Redis::start(), format!("- {{ key: tenant, {} }}", yearly(10)));
    let service = service(&any, &store(&redis));
    assert_eq!(remaining(&service, "tenant=acme").await, 9);
    let named = format!("{any}\n- {{ key: tenant, value: acme, {} }}", yearly(50));
    std::fs::write(service.path("rules/d.yaml"), super::yaml(&named)).unwrap();
    until("the count has moved", async || redis.keys().concat().contains("{id:acme}:d")).await;
    assert_eq!(remaining(&service, "tenant=acme").await, 48);
}
