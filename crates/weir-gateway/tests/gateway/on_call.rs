//! `top`, `block`, `override` and `overrides`, beside running gateways.

use serde_json::json;
use weir_tests::{Redis, until};

use super::{Gateway, folder_with, limit, mirror, run_in, store};

async fn fleet(redis: &Redis) -> [Gateway; 2] {
    let rest =
        format!("{}{}key = 'id:x-tenant'\noverrides = {{ big = '50/week' }}", store(redis), limit("3/day"));
    let upstream = mirror().await.0;
    [(); 2].map(|()| Gateway::start(upstream, &rest))
}

async fn call(gateway: &Gateway, tenant: &str) -> weir_tests::web::Reply {
    gateway.site.send("/", &[&format!("x-tenant: {tenant}")], ()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn top_shows_the_fleets_keys_in_a_form_that_the_other_commands_take() {
    let redis = Redis::start();
    let fleet = fleet(&redis).await;
    for (tenant, requests) in [("acme", 4), ("big", 5), ("\"<b>\t", 1)] {
        for n in 0..requests {
            call(&fleet[n % 2], tenant).await;
        }
    }
    let rows = json!([
        { "key": "id:big", "used": 5, "remaining": 45, "blocked": false },
        { "key": "id:acme", "used": 3, "remaining": 0, "blocked": false },
        { "key": "id:%22%3Cb%3E", "used": 1, "remaining": 2, "blocked": false },
    ]);
    let [one, _] = &fleet;
    assert_eq!(
        one.command("top --json").json(),
        json!([{ "limit": "api", "keys": 3, "at_limit": 1, "top": rows }])
    );
    one.command("top api").says(0, &["3 keys, 1 at the limit", "id:acme", "quota_fn"]);
    one.command("inspect api id:big --stored").says(0, &["45 of 50 remaining"]);
    one.command("inspect api id:big").says(1, &["add --stored"]);
    one.command("reset api --stored id:%22%3Cb%3E").says(0, &[": reset\n"]);
    one.command("inspect api --stord").says(2, &["--stored"]);
    one.command("reset api nobody").says(0, &["nothing was stored"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_holds_on_every_gateway_until_it_is_reset() {
    let redis = Redis::start();
    let fleet = fleet(&redis).await;
    for (tenant, line) in [("big", "block api big --for 1h"), ("-new", "block --for=1h api -new")] {
        fleet[0].command(line).says(0, &["blocked for"]);
        for gateway in &fleet {
            let reply = call(gateway, tenant).await;
            assert!(reply.status == 429 && reply.header("retry-after").parse::<u32>().unwrap() > 3000);
        }
    }
    assert_eq!(fleet[0].command("top --json").json()[0]["top"][0]["blocked"], true);
    fleet[0].command("reset api big").says(0, &[]);
    until("the block is lifted", async || call(&fleet[1], "big").await.status == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_override_reaches_running_and_new_gateways_until_it_is_cleared() {
    let redis = Redis::start();
    let [first, _] = fleet(&redis).await;
    let has =
        async |gateway: &Gateway, limit: &str| call(gateway, "acme").await.header("ratelimit-limit") == limit;
    first.command("overrides").says(0, &["there are no live overrides"]);
    first.command("override api acme --rate 5000/day --for 6h").says(0, &["api id:acme: 5000/d until 2"]);
    until("it has arrived", async || has(&first, "5000").await).await;
    assert!(has(&fleet(&redis).await[0], "5000").await);
    first.command("inspect api acme").says(0, &["of 5000 remaining", "under a live override"]);
    first.command("override api other --rate 9/min").says(0, &["until it is cleared", "starts afresh"]);
    first.command("overrides").says(0, &["id:acme: 5000/d ", "id:other: 9/min"]);

    // A block must land on the counter that the override gives the key.
    first.command("block api other --for 1h").says(0, &["9/min"]);
    until("it is blocked", async || call(&first, "other").await.status == 429).await;

    first.command("override api acme --clear").says(0, &["cleared"]);
    until("it has gone", async || has(&first, "3").await).await;
    first.command("override api other --rate unlimited").says(0, &["stays blocked for"]);

    let text = std::fs::read_to_string(first.path("weir.toml")).unwrap().replace("'api'", "'renamed'");
    run_in(&folder_with(&[("weir.toml", &text)]), "override api --stored id:other --clear")
        .says(0, &["cleared"]);
    assert!(!first.command("overrides").out.contains("id:other: unlimited"));
}

#[test]
fn mistakes_get_the_fix() {
    let redis = Redis::start();
    let text = format!(
        "{}overrides = false{}\n[[limit]]\nname = 'local'\nrate = '1/s'\nscope = 'instance'\n[[limit]]\nname = 'free'\nrate = 'unlimited'",
        store(&redis),
        limit("3/day")
    );
    let folder = folder_with(&[("weir.toml", &text)]);
    for line in ["top apo", "block apo 192.0.2.1 --for 1h", "override apo 192.0.2.1 --rate 1/s"] {
        run_in(&folder, line).says(1, &["did you mean \"api\""]);
    }
    run_in(&folder, "override api 192.0.2.1 --rate 5/day").says(1, &["overrides = false"]);
    run_in(&folder, "override api 192.0.2.1 --rate 1,000/day").says(1, &["write \"1000/d\""]);
    run_in(&folder, "block api 192.0.2.1").says(2, &["--for"]);
    run_in(&folder, "block local 192.0.2.1 --for 1h").says(1, &["per instance", "overrides = false"]);
    run_in(&folder, "block free 192.0.2.1 --for 1h").says(1, &["unlimited"]);
    run_in(&folder, "top").says(0, &["\"local\" is counted in each instance's memory"]);
    run_in(&folder_with(&[("weir.toml", &limit("1/s"))]), "top").says(1, &["[store]"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commands_show_a_billing_period_and_unblock_leaves_it() {
    let redis = Redis::start();
    let rest =
        format!("{}{}key = 'id:x-tenant'", store(&redis), limit("2/year in Asia/Tokyo credits 3 overage 4"));
    let gateway = Gateway::start(mirror().await.0, &rest);
    for _ in 0..6 {
        call(&gateway, "acme").await;
    }
    gateway.command("block api acme --for 1h").says(0, &[]);
    gateway.command("unblock api acme").says(0, &[": unblocked"]);
    gateway.command("unblock api acme").says(0, &["there is no block"]);
    assert_eq!(call(&gateway, "acme").await.header("ratelimit-remaining"), "2");
    let facts = ["used: 4\n", "credits: 0 left, 3 spent\n", "overage: 2\n", "-12-31T15:00:00Z: 0 spent\n"];
    gateway.command("inspect api acme").says(0, &facts);
    gateway.command("top").says(0, &["0 at the limit", "id:acme  3 credits spent  2 overage"]);
    assert_eq!(gateway.command("top --json").json()[0]["top"][0]["overage"], 2);

    gateway
        .command("override api acme --rate 10/year")
        .says(0, &["10/year until", "Asia/Tokyo credits 3 overage 4"]);
    assert_eq!(call(&gateway, "acme").await.header("ratelimit-remaining"), "9");
    gateway.command("reset api acme").says(0, &[]);
    gateway.command("inspect api acme").says(0, &["used: 0\n", "spent in this period: 5\n"]);
}

#[test]
fn a_command_on_a_pool_says_that_it_reaches_every_tenant() {
    let redis = Redis::start();
    let folder =
        folder_with(&[("weir.toml", &format!("{}{}fair_by = 'id:x-tenant'", store(&redis), limit("9/day")))]);
    run_in(&folder, "block api loud --for 1h").says(1, &["all its tenants", "has the tenant as its key"]);
    run_in(&folder, "block api --for 1h").says(0, &["every tenant"]);
    run_in(&folder, "reset api").says(0, &["runs out by itself"]);
}
