//! Costs by path, a limit's own response, thresholds, and requests that never reach the upstream.

use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use weir_tests::{free_port, until};

use super::{RESERVED, Shop, tokens};

#[tokio::test(flavor = "multi_thread")]
async fn the_most_specific_path_gives_the_cost_and_no_spelling_lowers_it() {
    let shop =
        Shop::selling("costs = { '/v1/{*rest}' = 50, '/v1/cheap' = 1, '/v1/{model}/dear' = 5000 }").await;
    let cases = [
        ("/other", RESERVED),
        ("/v1/other", 50),
        ("/v1/cheap?a=b", 1),
        ("/v1/m/dear", 5000),
        ("/v1/m/DEAR/", 5000),
        ("/v1/cheap/../m/dear", 5000),
        ("/other/../v1/cheap", RESERVED),
    ];
    for (number, (path, cost)) in cases.into_iter().enumerate() {
        shop.send(&number.to_string(), path, &[], "").await;
        shop.bills(&number.to_string(), cost).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_refuses_with_its_own_response_even_if_no_wait_would_help() {
    let own =
        r#"response = { status = 402, content_type = "application/json", body = '{"wait":{retry_after}}' }"#;
    let rate = "[[limit]]\nname = 'rate'\npaths = '/rate'\nrate = '0/day'\nreplaces = 'tokens'\nresponse.status = 403";
    let shop = Shop::open("", "", &(tokens(own) + rate)).await;
    shop.service.answers(json!({ "ids": { "org": "a" }, "rates": { "tokens": "1500/month" } }));
    assert_eq!(shop.get("a").await.status, 200);
    let spent = shop.get("a").await;
    assert_eq!((spent.status, spent.header("content-type")), (402, "application/json"));
    assert_eq!(spent.json()["wait"].to_string(), spent.header("retry-after"));

    shop.service.answers(json!({ "ids": { "org": "b" } }));
    let without_plan = shop.get("b").await;
    assert_eq!((without_plan.status, without_plan.json()), (402, json!({ "wait": null })));
    let other = shop.gateway.site.get("/rate").await;
    assert_eq!((other.status, &other.json()["status"]), (403, &json!(403)));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_threshold_is_posted_once_by_the_fleet_and_again_if_the_service_fails() {
    let notify = "[notify]\nurl = 'http://SERVICE/threshold'\nheaders = { authorization = 'Bearer own' }\n";
    let shop = Shop::open("", "", &(notify.to_owned() + &tokens("settle = 'header:x-cost'"))).await;
    shop.reload("settle =", "notify_at = [80, 100]\nsettle =").await;
    let second =
        crate::Gateway::launch(&std::fs::read_to_string(shop.gateway.path("weir.toml")).unwrap(), |_| {});
    shop.service.answers(json!({ "ids": { "org": "a b" }, "rates": { "tokens": "10000/month" } }));
    shop.service.script().failing_thresholds = 1;
    shop.service.responds(200, &[("x-cost", "8000")], "");
    shop.get("a").await;
    until("the event is sent again", async || shop.service.script().thresholds.len() == 2).await;
    shop.service.responds(200, &[("x-cost", "2000")], "");
    second.site.send("/", &["authorization: Bearer key-a"], ()).await;
    until("the last event is sent", async || shop.service.script().thresholds.len() >= 3).await;

    let events = shop.service.script().thresholds.clone();
    assert_eq!(Vec::from_iter(events.iter().map(|(_, event)| event["percent"].clone())), [80, 80, 100]);
    let (headers, event) = &events[1];
    assert_eq!(event, &events[0].1);
    assert!(
        headers["authorization"] == "Bearer own"
            && headers["idempotency-key"] == event["id"].as_str().unwrap()
    );
    let facts = ["limit", "key", "customer", "used", "amount"].map(|name| event[name].clone());
    assert_eq!(json!(facts), json!(["tokens", "id:a%20b", "a b", 8000, 10_000]));
    shop.gateway.logs("a key has reached a threshold", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_never_reaches_the_upstream_is_taken_off_the_invoice_alone() {
    let others = "[[limit]]\nname = 'rate'\nrate = '99/day'\n\
                  [[limit]]\nname = 'queue'\npaths = '/queue'\nrate = '1/h leaky-bucket burst 5'";
    let shop = Shop::open("", "", &(tokens("") + others)).await;
    shop.send("a", "/queue", &[], "").await;
    let mut waiting = TcpStream::connect(shop.gateway.site.address).await.unwrap();
    waiting
        .write_all(b"GET /queue HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key-a\r\n\r\n")
        .await
        .unwrap();
    shop.bills("a", 2 * RESERVED).await;
    drop(waiting);
    shop.bills("a", RESERVED).await;

    let gone = format!("upstream = 'http://127.0.0.1:{}'", free_port());
    shop.reload(&format!("upstream = 'http://{}'", shop.service.address), &gone).await;
    assert_eq!(shop.get("a").await.status, 502);
    shop.bills("a", RESERVED).await;
    assert_eq!(shop.gateway.command("inspect rate 127.0.0.1 --json").json()["used"], 3);
}
