use futures_util::future::join_all;
use serde_json::{Value, json};
use weir_tests::{Redis, until};

use super::{Api, LIMITS, ask, gateway};

const USAGE: &str = "/api/limits/calls/usage";

fn event(units: i64, id: &str) -> Value {
    json!({ "key": "acme", "units": units, "id": id })
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_is_recorded_once_and_read_as_the_command_prints_it() {
    let redis = Redis::start();
    let (gateway, api) = gateway(&redis, LIMITS).await;
    let (_process, other) = Api::standalone(&gateway.folder, &[]);
    ask(&gateway, "beta", 2).await;
    let replies =
        join_all([&api, &other, &api, &other].map(|api| api.post(USAGE, event(1500, "event-17")))).await;
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
    for (units, id, status) in [
        (7, "event-17", 409),
        (-1500, "event-17", 409),
        (-200, "refund", 200),
        (-200, "refund", 200),
        (0, "none", 400),
        (1, "", 400),
    ] {
        assert_eq!(other.post(USAGE, event(units, id)).await.status, status, "{units} {id}");
    }
    assert_eq!(api.post("/api/limits/cals/usage", event(1, "a")).await.status, 404);
    assert_eq!(api.post(USAGE, json!({ "key": "acme", "units": 1.5, "id": "a" })).await.status, 400);
    assert_eq!(ask(&gateway, "acme", 1).await, 0);

    let sorted = |text: &str| std::collections::BTreeSet::from_iter(text.lines().map(str::to_owned));
    let today = &humantime::format_rfc3339(std::time::SystemTime::now()).to_string()[..10];
    assert_eq!(sorted(&api.get(USAGE).await.body), sorted(&gateway.command("usage calls --json").out));
    assert_eq!(api.get(USAGE).await.body.lines().count(), 2);
    assert_eq!(
        api.get(&format!("{USAGE}?key=acme&by=day")).await.body,
        gateway.command("usage calls acme --by day --json").out
    );
    for (query, units) in
        [(format!("key=acme&from={today}"), 1300), (format!("key=id:acme&stored=true&to={today}"), 0)]
    {
        assert_eq!(api.get(&format!("{USAGE}?{query}")).await.json()["units"], units, "{query}");
    }
    for query in ["from=01/02/2026", "from=2026-02-30", "form=2026-01-01", "from=2026-01-02&to=2026-01-01"] {
        let reply = api.get(&format!("{USAGE}?{query}")).await;
        assert!(reply.status == 400 && reply.json()["error"].is_string(), "{reply:?}");
    }
    gateway.logs("the console has recorded usage", 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_redis_missed_is_safe_to_repeat() {
    let mut redis = Redis::durable();
    let (_gateway, api) = gateway(&redis, LIMITS).await;
    redis.process.kill();
    assert_eq!([api.post(USAGE, event(100, "a")).await.status, api.get(USAGE).await.status], [503, 503]);
    redis.restart();
    until("the record is taken", async || api.post(USAGE, event(100, "a")).await.status == 200).await;
    assert_eq!(api.get(USAGE).await.json()["units"], 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_goes_in_a_header_and_reaches_no_log() {
    let redis = Redis::start();
    let (gateway, api) =
        gateway(&redis, "[[limit]]\nname = 'calls'\nkey = 'bearer'\nrate = '1000/month'").await;
    api.post(USAGE, json!({ "key": "sk-hidden", "units": 3, "id": "a" })).await;
    api.post("/api/block", json!({ "key": "sk-hidden", "for": "1h" })).await;
    assert_eq!(api.send(USAGE, &["x-weir-key: sk-hidden"], String::new()).await.json()["units"], 3);
    let in_url = api.get(&format!("{USAGE}?key=sk-hidden")).await;
    assert!(in_url.status == 400 && in_url.body.contains("X-Weir-Key"));
    let found = api.post("/api/find", json!({ "value": "sk-hidden" })).await.json();
    assert_eq!(found, json!([tower_weir::Key::secret("sk-hidden").to_string()]));
    gateway.logs("the console has made a change", 1).await;
    assert!(!gateway.process.output().contains("hidden"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refund_reaches_an_earlier_period_and_one_that_is_too_large_is_refused() {
    let redis = Redis::start();
    let (_gateway, api) = gateway(&redis, LIMITS).await;
    let previous = format!("{USAGE}?key=acme&period=previous");
    let then = api.get(&previous).await.json()["from"].clone();
    let earlier = |units: i64, id: &str| json!({ "key": "acme", "units": units, "id": id, "made_at": then });
    assert_eq!(api.post(USAGE, earlier(407, "used")).await.status, 200);

    let refused = api.post(USAGE, event(-100, "late")).await;
    assert!(refused.status == 422 && refused.body.contains("made_at"), "{}", refused.body);
    assert_eq!(api.post(USAGE, earlier(-408, "late")).await.status, 422);
    for _ in 0..2 {
        assert_eq!(api.post(USAGE, earlier(-400, "late")).await.status, 200);
    }
    assert_eq!(api.get(&previous).await.json()["units"], 7);
    let future = json!({ "key": "acme", "units": 1, "id": "a", "made_at": "2999-01-01" });
    assert_eq!(api.post(USAGE, future).await.status, 400);
}
