use serde_json::{Value, json};
use weir_tests::{Redis, free_port, until, web::Site};

use super::{ask, descriptor, post, quota, service, yearly};
use crate::{Gateway, store};

/// The status and what remains, after one descriptor with these further fields.
async fn spend(service: &Gateway, entries: &str, fields: Value) -> (u16, u64) {
    let mut descriptor = descriptor(entries);
    descriptor.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let reply = post(service, json!({ "domain": "d", "descriptors": [descriptor] })).await;
    (reply.status, reply.json()["statuses"][0]["limitRemaining"].as_u64().unwrap_or(0))
}

#[tokio::test]
async fn each_entry_takes_the_exact_value_then_a_wildcard_then_the_bare_key() {
    let [one, two, three, four, five, six] = [1, 2, 3, 4, 5, 6].map(yearly);
    let service = service(
        &format!(
            "- {{ key: k, {one}, descriptors: [{{ key: sub, {five} }}] }}\n- {{ key: k, value: a*z, {two} }}\n\
             - {{ key: k, value: 'a*', {three} }}\n- {{ key: k, value: abz, {four} }}\n- {{ key: k, value: 123, {six} }}"
        ),
        "",
    );
    for (entries, expected) in
        [("k=x", 1), ("k=ABZ", 1), ("k=az", 2), ("k=ab", 3), ("k=abz", 4), ("k=x,sub=1", 5), ("k=123", 6)]
    {
        assert_eq!(quota(&service, entries).await, expected, "{entries}");
    }
    // There is no backtracking, and a longer descriptor has no limit.
    for entries in ["k=abz,sub=1", "k=x,sub=1,more=1", "other=x"] {
        assert_eq!(
            ask(&service, &[entries]).await.json()["statuses"],
            json!([{ "code": "OK" }]),
            "{entries}"
        );
    }
}

#[tokio::test]
async fn a_counter_belongs_to_the_values_unless_they_share_a_threshold() {
    let one = yearly(1);
    let descriptors = format!(
        "- {{ key: own, value: 'a*', {one} }}\n- {{ key: shared, value: 'a*', share_threshold: true, {one} }}\n\
         - {{ key: a, descriptors: [{{ key: b, {one} }}] }}"
    );
    let service = service(&descriptors, "");
    for (entries, status) in [
        ("own=a1", 200),
        ("own=a2", 200),
        ("shared=a1", 200),
        ("shared=a2", 429),
        ("a=x_b_y,b=z", 200),
        ("a=x,b=y_b_z", 200),
    ] {
        assert_eq!(ask(&service, &[entries]).await.status, status, "{entries}");
    }
}

#[tokio::test]
async fn each_descriptor_is_counted_by_itself_and_a_token_budget_is_enforced() {
    let redis = Redis::start();
    for rest in [String::new(), store(&redis)] {
        let service =
            service(&format!("- {{ key: a, {} }}\n- {{ key: b, {} }}", yearly(1), yearly(100)), &rest);
        ask(&service, &["a=1", "b=1"]).await;
        let reply = ask(&service, &["a=1", "b=1"]).await.json();
        assert_eq!([&reply["overallCode"], &reply["statuses"][0]["code"]], ["OVER_LIMIT"; 2]);
        assert_eq!(reply["statuses"][1]["limitRemaining"], 98);

        let hits = async |hits: u64| spend(&service, "b=2", json!({ "hitsAddend": hits.to_string() })).await;
        assert_eq!([hits(0).await, hits(70).await, hits(0).await], [(200, 100), (200, 30), (200, 30)]);
        assert_eq!([hits(70).await, hits(0).await], [(429, 0), (429, 0)]);
        let refund = async |entries: &str, hits: u64| {
            spend(&service, entries, json!({ "hits_addend": hits, "is_negative_hits": true })).await
        };
        assert_eq!([refund("b=2", 50).await, refund("b=2", 500).await], [(200, 10), (200, 100)]);
        assert_eq!(refund("b=unseen", 5).await, (200, 100));
        assert_eq!(spend(&service, "b=3", json!({ "hitsAddend": u64::MAX })).await, (429, 0));
    }
    assert!(!redis.keys().concat().contains("unseen"));
}

#[tokio::test]
async fn another_algorithm_is_one_more_line_and_counts_no_denial() {
    let descriptors = "- { key: a, rate_limit: { unit: DAY, unit_multiplier: 2, requests_per_unit: 10, algorithm: sliding-log } }\n\
                       - { key: b, rate_limit: { unit: day, requests_per_unit: 1, algorithm: token-bucket, burst: 5 } }";
    let service = service(descriptors, "");
    let limit = json!({ "requestsPerUnit": 10, "unit": "DAY", "unitMultiplier": 2 });
    let status =
        json!({ "code": "OK", "currentLimit": limit, "limitRemaining": 9, "durationUntilReset": "172800s" });
    assert_eq!(ask(&service, &["a=1"]).await.json()["statuses"][0], status);
    assert_eq!(spend(&service, "a=1", json!({ "hitsAddend": 10 })).await, (429, 0));
    assert_eq!(spend(&service, "a=1", json!({})).await, (200, 8));
    assert_eq!(spend(&service, "b=1", json!({})).await, (200, 4));
}

#[tokio::test]
async fn unlimited_shadow_replaced_and_own_limits() {
    let descriptors = "- { key: shut, rate_limit: { name: shut, unit: year, requests_per_unit: 0 } }\n\
                       - { key: free, rate_limit: { unlimited: true, replaces: [{ name: shut }] } }\n\
                       - { key: shadow, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 0 } }";
    let service = service(descriptors, "");
    assert_eq!(ask(&service, &["shut=1"]).await.status, 429);
    let statuses = json!([{ "code": "OK" }, { "code": "OK", "limitRemaining": u32::MAX }]);
    assert_eq!(ask(&service, &["shut=1", "free=1"]).await.json()["statuses"], statuses);
    assert_eq!(spend(&service, "shadow=1", json!({})).await, (200, 0));

    let own = json!({ "limit": { "requestsPerUnit": 7, "unit": "YEAR" } });
    assert_eq!(spend(&service, "shut=1", own.clone()).await, (200, 6));
    let unknown = json!({ "domain": "other", "descriptors": [{ "entries": [], "limit": own["limit"] }] });
    assert_eq!(post(&service, unknown).await.json()["statuses"], json!([{ "code": "OK" }]));

    assert_eq!(ask(&super::service(descriptors, "shadow_mode = true"), &["shut=1"]).await.status, 200);
}

#[tokio::test]
async fn quota_mode_denies_when_all_are_over_and_sends_the_metadata_of_those_that_passed() {
    let [one, two] = [1, 2].map(yearly);
    let descriptors = format!(
        "- {{ key: a, quota_mode: true, {one}, metadata: {{ to: {{ name: a }} }} }}\n\
         - {{ key: b, quota_mode: true, {two}, metadata: {{ to: {{ name: b, cost: 2 }} }} }}"
    );
    let service = service(&descriptors, "response_dynamic_metadata = true");
    for (status, to) in [
        (200, json!({ "name": "a", "cost": 2 })),
        (200, json!({ "name": "b", "cost": 2 })),
        (429, json!(null)),
    ] {
        let reply = ask(&service, &["a=1", "b=1"]).await;
        assert_eq!((reply.status, &reply.json()["dynamicMetadata"]["metadata"]["to"]), (status, &to));
    }
    assert_eq!(ask(&super::service(&descriptors, ""), &["a=1"]).await.json().get("dynamicMetadata"), None);
}

#[tokio::test]
async fn a_store_failure_is_left_to_envoy_unless_the_policy_is_local() {
    for (policy, statuses) in [("open", [503, 503]), ("closed", [503, 503]), ("local", [200, 429])] {
        let rest = format!(
            "[store]\nurl = 'redis://127.0.0.1:{}'\ntimeout = '30s'\non_failure = '{policy}'",
            free_port()
        );
        let service = service(&format!("- {{ key: a, {} }}", yearly(1)), &rest);
        assert_eq!([ask(&service, &["a=1"]).await.status, ask(&service, &["a=1"]).await.status], statuses);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_instances_are_exact_together() {
    let redis = Redis::start();
    let fleet = [(); 2].map(|()| service(&format!("- {{ key: a, {} }}", yearly(100)), &store(&redis)));
    let replies = futures_util::future::join_all((0..300).map(|n| ask(&fleet[n % 2], &["a=1"]))).await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commands_work_on_these_limits_and_no_value_becomes_a_label() {
    let redis = Redis::start();
    let descriptors = format!(
        "- {{ key: user, secret: false, detailed_metric: true, {} }}\n- {{ key: user, value: big, {} }}",
        yearly(1),
        yearly(9)
    );
    let text = format!("admin = '127.0.0.1:0'\n{}{}", super::SECTION, store(&redis));
    let folder = crate::folder_with(&[("weir.toml", &text), ("rules/d.yaml", &super::yaml(&descriptors))]);
    let mut service = Gateway::in_folder(folder, |_| {});
    let admin = Site::new(service.process.address_after("serving /metrics"));
    for entries in ["user=big", "user=big", "user=}\n{odd"] {
        ask(&service, &[entries]).await;
    }
    let rows = json!([
        { "key": "id:big", "used": 2, "remaining": 7, "blocked": false },
        { "key": "id:%7D%0A%7Bodd", "used": 1, "remaining": 0, "blocked": false },
    ]);
    assert_eq!(
        service.command("top --json").json(),
        json!([{ "limit": "d/user", "keys": 2, "at_limit": 1, "top": rows }])
    );
    let metrics = admin.get("/metrics").await.body;
    assert!(metrics.contains("limit=\"d/user\"") && !metrics.contains("big") && !metrics.contains("odd"));

    service.command("inspect d/user big").says(0, &["7 of 9 remaining"]);
    service.command("inspect d/usr big").says(1, &["did you mean \"d/user\""]);
    service.command("block d/user big --for 1h").says(0, &[]);
    assert_eq!(ask(&service, &["user=big"]).await.status, 429);
    service.command("reset d/user big").says(0, &[]);
    until("the block is lifted", async || ask(&service, &["user=big"]).await.status == 200).await;
    service.command("override d/user big --rate 50/day").says(0, &[]);
    until("the override applies", async || quota(&service, "user=big").await == 50).await;
    service.command("override d/user big --clear").says(0, &[]);
    until("the override has ended", async || quota(&service, "user=big").await == 9).await;
    for hits in [500, 0] {
        assert_eq!(spend(&service, "user=big", json!({ "hitsAddend": hits })).await, (429, 0));
    }
}

#[tokio::test]
async fn a_token_budget_holds_under_the_local_policy() {
    let rest =
        format!("[store]\nurl = 'redis://127.0.0.1:{}'\ntimeout = '30s'\non_failure = 'local'", free_port());
    let service = service(&format!("- {{ key: a, {} }}", yearly(100)), &rest);
    for (hits, expected) in [(90, (200, 10)), (500, (429, 0)), (0, (429, 0))] {
        assert_eq!(spend(&service, "a=1", json!({ "hitsAddend": hits })).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_so_long_that_it_is_hashed_has_the_quota_of_the_descriptor_without_a_value() {
    let redis = Redis::start();
    let descriptors = format!("- {{ key: u, value: vip, {} }}\n- {{ key: u, {} }}", yearly(1000), yearly(1));
    let service = service(&descriptors, &store(&redis));
    ask(&service, &[&format!("u={}", "x".repeat(64))]).await;
    let top = service.command("top --json").json();
    assert_eq!(top[0]["at_limit"], 1);
    let line = format!("inspect d/u --stored {}", top[0]["top"][0]["key"].as_str().unwrap());
    service.command(&line).says(0, &["0 of 1 remaining"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_budget_holds_through_an_outage_and_its_hits_and_refunds_arrive() {
    let mut redis = Redis::durable();
    let service = service(&format!("- {{ key: a, {} }}", yearly(100)), &store(&redis));
    assert_eq!(spend(&service, "a=1", json!({ "hitsAddend": 90 })).await, (200, 10));
    redis.process.kill();
    weir_tests::until("the outage is known", async || {
        ask(&service, &["a=other"]).await;
        service.process.output().contains("unavailable")
    })
    .await;
    let refund = json!({ "hitsAddend": 5, "isNegativeHits": true });
    for (fields, expected) in
        [(refund, (200, 15)), (json!({ "hitsAddend": 12 }), (200, 3)), (json!({ "hitsAddend": 8 }), (429, 0))]
    {
        assert_eq!(spend(&service, "a=1", fields).await, expected);
    }
    redis.restart();
    weir_tests::until("Redis has it all", async || {
        service.command("inspect d/a 1").out.contains("5 in debt")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_console_shows_and_resets_a_descriptor() {
    let redis = Redis::start();
    let rest = format!("{}[console]\nlisten = '127.0.0.1:0'\ntoken = 't'", store(&redis));
    let mut service = service(&format!("- {{ key: user, {} }}", yearly(1)), &rest);
    let console = Site::new(service.process.address_after("serving the console"));
    let call = async |line: &str, body: serde_json::Value| {
        console.send(line, &["authorization: Bearer t"], body.to_string()).await.json()
    };
    for status in [200, 429, 429] {
        assert_eq!(ask(&service, &["user=sk-hidden"]).await.status, status);
    }
    let key = call("POST /api/find", json!({ "value": "sk-hidden" })).await[0].as_str().unwrap().to_owned();
    let expected = json!([{ "limit": "d/user", "key": key, "refused": 2 }]);
    weir_tests::until("the refusals are published", async || {
        call("/api/refused", json!(null)).await == expected
    })
    .await;
    assert_eq!(call(&format!("/api/key?key={key}"), json!(null)).await["limits"][0]["remaining"], 0);
    call("POST /api/reset", json!({ "limit": "d/user", "key": key, "stored": true })).await;
    assert_eq!(ask(&service, &["user=sk-hidden"]).await.status, 200);
}
