use serde_json::json;
use weir_tests::{Process, Redis, web::Site};

use super::{Api, LIMITS, ask, gateway};
use crate::{Gateway, weir};

#[tokio::test(flavor = "multi_thread")]
async fn top_shows_the_refusals_of_all_instances_first() {
    let redis = Redis::start();
    let (first, api) = gateway(&redis, LIMITS).await;
    let second = Gateway::launch(&std::fs::read_to_string(first.path("weir.toml")).unwrap(), |_| {});
    first.command("top --refused").says(0, &["no instance has reported any traffic in the last 15m"]);
    for (gateway, tenant, times) in
        [(&first, "acme", 45), (&second, "acme", 60), (&second, "beta", 6), (&first, "calm", 5)]
    {
        ask(gateway, tenant, times).await;
    }
    let expected = json!([{ "limit": "api", "key": "id:acme", "refused": 100 }, { "limit": "api", "key": "id:beta", "refused": 1 }]);
    api.shows_refused(expected.clone()).await;

    let scans = redis.calls("scan");
    for since in ["1min", "1h", "24h"] {
        let refused = first.command(&format!("top --refused --since {since} --json")).json();
        assert!(
            refused == expected || since == "1min" && refused.as_array().unwrap().len() <= 2,
            "{refused}"
        );
    }
    assert_eq!(first.command("top calls --refused --json").json(), json!([]));
    let activity = api.get("/api/activity").await.json();
    assert_eq!(api.get("/screens/overview").await.status, 200);
    assert_eq!((redis.calls("scan"), activity["instances"].as_array().unwrap().len()), (scans, 2));

    let top = first.command("top").out;
    assert!(
        top.starts_with("refused most in the last 15m") && top.find("api id:acme") < top.find("api (5/d)"),
        "{top}"
    );
    assert_eq!(first.command("top --json").json()[0]["at_limit"], 3);
    first.command("top --refused --since 2d").says(2, &["24h or less"]);
    assert_eq!(api.get("/api/refused?since=soon").await.status, 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_can_opt_out() {
    let redis = Redis::start();
    let mut gateway = Gateway::start(
        crate::mirror().await.0,
        &format!("{}activity = false\n{LIMITS}", crate::store(&redis)),
    );
    ask(&gateway, "acme", 9).await;
    gateway.process.signal("TERM");
    weir_tests::until("it has stopped", async || gateway.process.exit_status().is_some()).await;
    assert!(redis.get::<Vec<String>>("KEYS *activity*").is_empty());
    gateway.command("top --refused").says(1, &["activity = false"]);
    assert!(gateway.command("top").out.starts_with("api (5/d)"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_shows_its_own_requests() {
    let mut demo = Process::spawn(weir().args(["--listen", "127.0.0.1:0"]));
    let (site, api) = (Site::new(demo.address_after("curl")), Api::printed_by(&mut demo));
    let mut refused = 0;
    for _ in 0..13 {
        refused += u64::from(site.get("/").await.status == 429);
    }
    assert!(refused > 0);
    assert_eq!(
        api.get("/api/refused").await.json(),
        json!([{ "limit": "demo", "key": "ip:127.0.0.1", "refused": refused }])
    );
    assert_eq!(api.post("/api/reset", json!({ "limit": "demo", "key": "127.0.0.1" })).await.status, 200);
    assert_eq!(site.get("/").await.status, 200);
}
