use futures_util::future::join_all;
use serde_json::json;
use weir_tests::{free_port, ms, until, web::Site};

use super::{PLAN, RESERVED, Shop, tokens};

fn lookups(shop: &Shop) -> usize {
    shop.service.script().lookups.len()
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_requests_share_one_lookup_and_usage_survives_a_rotated_key_and_a_reload() {
    let shop = Shop::open("", "headers = { authorization = 'Bearer own' }", &tokens("paths = '/'")).await;
    shop.service.script().lookup_time = ms(200);
    shop.service.answers(json!({ "ids": { "org": "acme" }, "rates": { "tokens": PLAN } }));
    assert!(join_all((0..30).map(|_| shop.get("old"))).await.iter().all(|reply| reply.status == 200));
    assert_eq!(shop.gateway.site.get("/free").await.status, 200);
    shop.reload("cost = 1000", "cost = 1").await;
    shop.get("old").await;
    shop.get("new").await;
    shop.bills("acme", 30 * RESERVED + 2).await;

    let seen = shop.service.script().lookups.clone();
    assert_eq!(Vec::from_iter(seen.iter().map(|(_, key)| key)), ["key-old", "key-new"]);
    assert_eq!(seen[0].0["authorization"], "Bearer own");
    assert!(!shop.gateway.process.output().contains("key-old"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_or_invalid_key_gets_401_and_guessing_gets_429_without_locking_customers_out() {
    let shop = Shop::selling("").await;
    let with = async |token: &str| {
        shop.gateway.site.send("/", &[&format!("authorization: Bearer {token}")], ()).await
    };
    let anonymous = shop.gateway.site.get("/").await;
    assert_eq!((anonymous.status, anonymous.header("www-authenticate"), lookups(&shop)), (401, "Bearer", 0));
    let start = tokio::time::Instant::now();
    assert_eq!([with("wrong").await.status, with("wrong").await.status], [401, 401]);
    assert!(lookups(&shop) == 1 || start.elapsed() >= ms(5000));

    let customers = Vec::from_iter((0..100).map(|n| n.to_string()));
    assert!(
        join_all(customers.iter().map(|org| shop.get(org))).await.iter().all(|reply| reply.status == 200)
    );
    let (before, start) = (lookups(&shop), tokio::time::Instant::now());
    let guesses = Vec::from_iter((0..300).map(|n| format!("guess-{n}")));
    let replies = join_all(guesses.iter().map(|token| with(token))).await;
    assert_eq!(shop.get("5").await.status, 200);
    let asked = lookups(&shop) - before;
    assert!(asked as u128 <= 20 + start.elapsed().as_millis() / 100, "{asked}");
    assert_eq!(replies.iter().filter(|reply| reply.status == 429).count(), 300 - asked);
    assert_eq!(shop.service.script().requests.len(), 101);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_any_failure_the_last_answer_stays_in_use_and_an_unknown_key_gets_503() {
    let shop = Shop::open("", "cache = '0s'", &tokens("")).await;
    let ids = r#""ids":{"org":"a"}"#;
    let failures = [
        (404, r#"{"valid":false}"#.to_owned()),
        (401, String::new()),
        (200, "<html>".to_owned()),
        (200, "[false]".to_owned()),
        (200, r#"{"ids":{"user":"1"}}"#.to_owned()),
        (200, r#"{"ids":{"org":"a\r\nx: y"}}"#.to_owned()),
        (200, format!(r#"{{{ids},"rates":{{"tokens":"key-secret-a"}}}}"#)),
        (200, format!(r#"{{{ids},"rates":{{"tokens":"3 concurrent"}}}}"#)),
        (200, format!(r#"{{{ids},"weight":0}}"#)),
        (200, format!(r#"{{{ids},"x":"{}"}}"#, "x".repeat(70_000))),
    ];
    for (number, failure) in failures.into_iter().enumerate() {
        let org = if number == 6 { "secret-a".to_owned() } else { number.to_string() };
        shop.service.script().plan = None;
        until("the key has a plan", async || shop.get(&org).await.status == 200).await;
        shop.service.script().plan = Some(failure.clone());
        let reply = shop.get(&org).await;
        assert_eq!((reply.status, reply.header("ratelimit-limit")), (200, "1000000"), "{failure:?}");
        assert_eq!(shop.get(&format!("new-{number}")).await.status, 503, "{failure:?}");
    }
    assert!(shop.metric(r#"weir_lookups_total{result="failed"}"#).await >= 10);
    shop.gateway.logs("the service answered 404", 1).await;
    assert!(!shop.gateway.process.output().contains("key-secret"));

    shop.reload("cache = '0s'", "cache = '0s'\nmax_stale = '1ms'").await;
    assert_eq!(shop.get("0").await.status, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_that_hangs_has_failed_and_a_revoked_key_does_not_come_back_then() {
    let shop = Shop::open("", "cache = '0s'", &tokens("")).await;
    assert_eq!([shop.get("kept").await.status, shop.get("revoked").await.status], [200, 200]);
    shop.service.answers(json!({ "valid": false }));
    assert_eq!(shop.get("revoked").await.status, 401);
    shop.service.script().lookup_time = ms(600_000);
    assert_eq!(shop.get("kept").await.status, 200);
    until("the refusal is no longer cached", async || match shop.get("revoked").await.status {
        401 => false,
        status => (assert_eq!(status, 503), true).1,
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commands_use_the_stored_plan_and_an_override_wins_over_it() {
    let shop = Shop::open("", "cache = '0s'", &tokens("")).await;
    let inspect = || shop.gateway.command("inspect tokens acme").out;
    for rate in ["5000/month starts 15 credits 500", "9000/month starts 15 credits 500"] {
        shop.service
            .answers(json!({ "ids": { "org": "acme" }, "rates": { "tokens": rate, "unknown": "1/s" } }));
        shop.get("a").await;
        until("the plan is stored", async || inspect().contains(rate)).await;
    }
    assert!(inspect().contains("7000 of 9000 remaining") && !inspect().contains("override"), "{}", inspect());
    let report = shop.gateway.command("usage tokens --json").json();
    assert!(report["units"] == 2000 && report.to_string().contains("-15T00:00:00"), "{report}");
    assert_eq!(shop.gateway.command("top --json").json()[0]["top"][0]["remaining"], 7500);
    shop.gateway.logs("a rate in the lookup's answer is ignored", 1).await;

    shop.gateway.command("override tokens acme --rate 2500/month").says(0, &[]);
    until("the override applies", async || shop.get("a").await.header("ratelimit-limit") == "2500").await;
    shop.gateway.command("override tokens acme --clear").says(0, &[]);
    shop.service.answers(json!({ "ids": { "org": "acme" } }));
    until("the plan has ended", async || {
        shop.get("a").await.status == 429 && inspect().contains("(0/month)")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plan_that_was_looked_up_in_an_outage_is_stored_after_it() {
    let mut shop = Shop::selling("").await;
    shop.redis.process.kill();
    assert_eq!(shop.get("acme").await.status, 200);
    shop.redis.restart();
    let inspect = || shop.gateway.command("inspect tokens acme").out;
    until("the plan and the usage are stored", async || inspect().contains("999000 of 1000000")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn upstream_headers_replace_the_clients_in_every_spelling() {
    let top = "upstream_headers = { Authorization = 'Bearer provider', x-org = '{lookup:org}/{lookup:user}', host = 'llm', x-api-key = '' }";
    let rest = tokens("") + "[exempt]\npaths = '/health'";
    let shop = Shop::open(top, "key = ['bearer', 'header:x-api-key']", &rest).await;
    let forged = ["x-api-key: key-acme", "x-org: other", "x_org: other", "connection: x-org"];
    assert_eq!(shop.gateway.site.send("/", &forged, ()).await.status, 200);
    let (headers, _) = shop.service.last_request();
    assert_eq!(
        ["authorization", "x-org", "host"].map(|name| headers[name].clone()),
        ["Bearer provider", "acme/7", "llm"]
    );
    assert!(!headers.contains_key("x_org") && !headers.contains_key("x-api-key"));

    shop.gateway.site.send("/health", &forged[..3], ()).await;
    assert!(!shop.service.last_request().0.contains_key("x-org"));
    shop.service.answers(json!({ "ids": { "org": "acme" }, "rates": { "tokens": PLAN } }));
    assert_eq!(shop.get("without-user").await.status, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_gets_the_sellers_credential_never_gets_a_customers() {
    let keys = "key = ['bearer', 'header:x-api-key', 'query:key']";
    let shop = Shop::open("upstream_headers.authorization = 'Bearer provider'", keys, &tokens("")).await;
    assert_eq!(
        shop.gateway.site.send("/a?key=key-acme&alt=sse", &["x-api-key: key-acme"], ()).await.status,
        200
    );
    let (headers, _) = shop.service.last_request();
    assert!(headers["authorization"] == "Bearer provider" && !headers.contains_key("x-api-key"));
    assert_eq!(shop.service.script().last_uri, "/a?alt=sse");
    for query in ["key[]=key-acme", "%5Bkey%5D=key-acme", "KEY=key-acme", "+key=key-acme", "a=1;key=key-acme"]
    {
        assert_eq!(shop.gateway.site.get(&format!("/a?{query}&alt=sse")).await.status, 200, "{query}");
        assert_eq!(shop.service.script().last_uri, "/a?alt=sse");
    }
    let twice = ["x-api-key: key-acme", "x_api_key: key-acme", "x.api.key: key-acme"];
    assert_eq!(shop.gateway.site.send("/a", &twice, ()).await.status, 200);
    assert!(shop.service.last_request().0.values().all(|value| value != "key-acme"));

    let shop = Shop::open("upstream_headers.x-org = '{lookup:org}'", keys, &tokens("")).await;
    shop.gateway.site.send("/a?key=key-acme", &["x-api-key: key-acme"], ()).await;
    assert_eq!(shop.service.last_request().0["x-api-key"], "key-acme");
    assert_eq!(shop.service.script().last_uri, "/a?key=key-acme");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_in_shadow_or_with_a_missing_key_policy_refuses_no_anonymous_request() {
    let shop = Shop::selling("mode = 'shadow'").await;
    assert_eq!(shop.gateway.site.get("/").await.status, 200);
    assert_eq!(shop.gateway.site.send("/", &["authorization: Bearer wrong"], ()).await.status, 200);
    shop.get("a").await;
    shop.bills("a", RESERVED).await;

    let free = "missing_key = 'skip'\nreplaces = 'free'\n[[limit]]\nname = 'free'\nrate = '1/day'";
    shop.reload("mode = 'shadow'", free).await;
    let anonymous = async || shop.gateway.site.get("/").await.status;
    assert_eq!([anonymous().await, anonymous().await, shop.get("a").await.status], [200, 429, 200]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fair_limit_takes_its_tenant_and_weight_from_the_plan() {
    let shop =
        Shop::open("", "", "[[limit]]\nname = 'pool'\nrate = '4/day burst 400'\nfair_by = 'lookup:org'")
            .await;
    let mut admitted = [0, 0];
    for (org, weight) in [("heavy", 9), ("light", 1)] {
        shop.service
            .answers(json!({ "ids": { "org": org }, "weight": weight, "rates": { "pool": "1/day" } }));
        shop.get(org).await;
    }
    for turn in 0..500 {
        admitted[turn % 2] += usize::from(shop.get(["light", "heavy"][turn % 2]).await.status == 200);
    }
    // With equal weights, the tenant that asks first would get as many as the other.
    assert!(admitted[1] > admitted[0] + 20, "{admitted:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn forward_auth_looks_plans_up_too() {
    let top = format!("forward_auth = '127.0.0.1:{}'\nclient_ip.trusted_proxies = '127.0.0.1'", free_port());
    let mut shop = Shop::open(&top, "", &tokens("")).await;
    let site = Site::new(shop.gateway.process.address_after("frontend=\"forward_auth\""));
    for (token, status) in [("key-a", 200), ("wrong", 401)] {
        let headers =
            ["x-forwarded-method: GET", "x-forwarded-uri: /", &format!("authorization: Bearer {token}")];
        assert_eq!(site.send("/check", &headers, ()).await.status, status);
    }
    shop.bills("a", RESERVED).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_billing_day_does_not_move_an_invoice() {
    let shop = Shop::open("", "cache = '0s'", &tokens("")).await;
    let report =
        |period: &str| shop.gateway.command(&format!("usage tokens --json --period {period}")).json();
    let change_to = async |rate: &str| {
        shop.service.answers(json!({ "ids": { "org": "acme" }, "rates": { "tokens": rate } }));
        assert_eq!(shop.get("a").await.status, 200);
        until("the plan is stored", async || shop.gateway.command("inspect tokens acme").out.contains(rate))
            .await;
    };
    change_to("5000/month starts 15").await;
    let (previous, current) = (report("previous"), report("current"));
    change_to("9000/month starts 3").await;
    assert_eq!(report("previous"), previous);
    let changed = report("current");
    assert_eq!((&changed["from"], &changed["units"]), (&current["from"], &json!(2000)));
    assert!(changed["to"].as_str().unwrap().contains("-03T"), "{changed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rate_that_is_no_billing_period_fails_the_lookup_of_a_billing_period() {
    let shop = Shop::selling("").await;
    shop.service.answers(json!({ "ids": { "org": "acme" }, "rates": { "tokens": "5000/h" } }));
    assert_eq!(shop.get("a").await.status, 503);
    shop.gateway.logs("5000/day in UTC", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_takes_a_customers_api_key_for_the_customer() {
    let shop = Shop::selling("").await;
    assert_eq!(shop.get("acme").await.status, 200);
    for (value, id) in [("key-acme", "acme"), ("unseen", "unseen")] {
        shop.gateway.command(&format!("block tokens {value} --for 1h")).says(0, &[&format!("id:{id}:")]);
        assert_eq!(shop.get(id).await.status, 429);
    }
    assert!(!shop.gateway.command("overrides").out.contains("key-acme"));
}

#[tokio::test(flavor = "multi_thread")]
async fn recover_stores_the_plan_of_a_customer_who_was_first_seen_in_an_outage() {
    let shop = Shop::selling("").await;
    let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
    let line = format!(
        "{now} ERROR tower_weir::usage: usage has not reached Redis id=a limit=tokens \
         quota=\"9000/month starts 7\" key=id:new units=94 time={now} in_doubt=false logged_at={now}"
    );
    std::fs::write(shop.gateway.path("log"), line).unwrap();
    shop.gateway.command("recover log").says(0, &["94 units"]);
    let report = shop.gateway.command("usage tokens --json").json();
    assert!(report["units"] == 94 && report["from"].as_str().unwrap().contains("-07T"), "{report}");
}
