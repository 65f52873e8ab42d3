//! One key's status, and the changes to it.

use serde_json::json;
use tower_weir::{Key, Limit, Quota};
use weir_tests::{Cluster, Redis, patient, until};

use super::{Api, LIMITS, ask, gateway};
use crate::folder_with;

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_blocked_under_every_enforced_limit_and_a_block_outlives_its_limit() {
    let others = "[[limit]]\nname = 'shadow'\nkey = 'id:x-tenant'\nrate = '1/day'\nmode = 'shadow'\n\
                  [[limit]]\nname = 'pool'\nfair_by = 'id:x-tenant'\nrate = '1000/s'\n[[limit]]\nname = 'address'\nrate = '1000/s'";
    let redis = Redis::start();
    let (gateway, api) = gateway(&redis, &format!("{LIMITS}{others}")).await;
    assert_eq!(api.post("/api/block", json!({ "key": "acme", "for": "1h" })).await.status, 200);
    let blocked = async || {
        let blocks = api.get("/api/overrides").await.json()["blocks"].as_array().unwrap().clone();
        std::collections::BTreeSet::from_iter(
            blocks.iter().map(|block| block["limit"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(blocked().await, ["api", "calls"].map(str::to_owned).into());
    assert_eq!([ask(&gateway, "acme", 1).await, ask(&gateway, "beta", 1).await], [0, 1]);

    let path = gateway.path("weir.toml");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("'api'", "'renamed'")).unwrap();
    gateway.logs("reloaded", 1).await;
    assert_eq!(
        api.post("/api/unblock", json!({ "limit": "api", "key": "id:acme", "stored": true })).await.status,
        200
    );
    assert_eq!(api.post("/api/unblock", json!({ "key": "acme" })).await.status, 200);
    assert!(blocked().await.is_empty());

    let mistakes = [
        ("block", json!({ "key": "acme" }), 400, "how long"),
        ("block", json!({ "limit": "shadow", "key": "acme", "for": "1h" }), 400, "in shadow"),
        ("reset", json!({ "key": "acme" }), 400, "`limit` is missing"),
        ("reset", json!({ "limit": "cals", "key": "acme" }), 404, "calls"),
        ("override", json!({ "limit": "calls", "key": "acme", "rate": "1,000/min" }), 400, "ambiguous"),
    ];
    for (call, body, status, words) in mistakes {
        let reply = api.post(&format!("/api/{call}"), body).await;
        assert!(reply.status == status && reply.body.contains(words), "{reply:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_application_on_cluster_shows_its_refusals_and_no_limit_that_may_be_wrong() {
    let cluster = Cluster::start(false);
    let limiter = patient().redis(cluster.config()).unwrap();
    let (plan, key) = (Limit::new("api", Quota::per_day(20)), Key::id("acme"));
    for _ in 0..23 {
        let _ = limiter.check(&plan, &key).await;
    }
    let text = format!(
        "[store]\ncluster = '{}'\ntimeout = '30s'\n[[limit]]\nname = 'api'\nrate = '5/day'",
        cluster.nodes[0].url()
    );
    let folder = folder_with(&[("weir.toml", &text)]);
    let (_process, api) = Api::standalone(&folder, &[]);
    api.shows_refused(json!([{ "limit": "api", "key": "id:acme", "refused": 3 }])).await;
    assert_eq!(api.post("/api/find", json!({ "value": "acme" })).await.json(), json!(["id:acme"]));

    let status = async || {
        let status = &api.get("/api/key?key=id:acme").await.json()["limits"][0];
        json!([status["used"], status["remaining"], status["rate"]])
    };
    assert_eq!(status().await, json!([20, null, null]));
    let screen = api.get("/screens/key?key=id:acme").await.body;
    assert!(screen.contains("cannot know this key's plan") && !screen.contains("5/d"), "{screen}");
    api.post("/api/override", json!({ "limit": "api", "key": "id:acme", "stored": true, "rate": "50/day" }))
        .await;
    assert_eq!(status().await, json!([20, 30, "50/d"]));
    until("the application obeys", async || limiter.check(&plan, &key).await.is_ok()).await;
}
