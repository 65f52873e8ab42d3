use axum::{Extension, Router, routing::get};
use http::{HeaderName, request::Parts};
use tower_weir::{Key, KeyBy, KeyExtractor, Limit, MissingKey, Quota, Rules};
use weir_tests::web::{CLIENT, call, call_from};

use super::{Bench, budget, in_memory, rule, statuses};

fn api_key() -> KeyBy {
    KeyBy::header(HeaderName::from_static("x-api-key"))
}

struct ByMethod;

impl KeyExtractor for ByMethod {
    fn extract(&self, request: &Parts) -> Option<Key> {
        Some(Key::id(&request.method))
    }
}

#[tokio::test]
async fn code_can_name_the_key_that_the_layer_used() {
    let (bench, ip) = (Bench::new(), Key::ip([203, 0, 113, 7]));
    let cases: [(KeyBy, Key); 14] = [
        (KeyBy::ip(), ip.clone()),
        (KeyBy::global(), Key::global()),
        (KeyBy::route(), Key::route("/users/{id}")),
        (api_key(), Key::secret("one")),
        (KeyBy::bearer(), Key::secret("two")),
        (KeyBy::query("key"), Key::secret("th ree")),
        (KeyBy::cookie("session"), Key::secret("four")),
        (KeyBy::extension(|user: &u32| Key::id(user)), Key::id(5)),
        (KeyBy::tuple([api_key(), KeyBy::ip()]), Key::tuple([Key::secret("one"), ip.clone()])),
        (KeyBy::from_fn(|request| Some(Key::id(request.uri.path()))), Key::id("/users/1")),
        (KeyBy::from_async_fn(|_| async { std::io::Result::Ok(Some(Key::id("later"))) }), Key::id("later")),
        (ByMethod.into(), Key::id("GET")),
        (Key::id("constant").into(), Key::id("constant")),
        (KeyBy::tuple([KeyBy::query("absent"), KeyBy::ip()]), ip),
    ];
    let headers = [
        "x-api-key: one",
        "authorization: bEARER  two",
        "cookie: xsession=no; session=\"fou%72\"; other=old",
    ];
    for (n, (by, key)) in cases.into_iter().enumerate() {
        let limit = Limit::new(n.to_string(), Quota::per_minute(9));
        let layer = bench.layer(tower_weir::Rule::from(limit.clone()).key(by));
        let app = Router::new().route("/users/{id}", get("")).layer(layer).layer(Extension(5_u32));
        assert_eq!(call(&app, "/users/1?monkey=x&%6Bey=th+re%65", &headers).await.status, 200);
        assert_eq!(bench.limiter.peek(&limit, &key).await.unwrap().remaining(), 8, "{key}");
    }
    assert!(!bench.redis.keys().iter().any(|key| key.contains("{s:one") || key.contains("four")));
}

#[tokio::test]
async fn a_header_that_spells_an_address_does_not_touch_its_budget() {
    let app = in_memory(rule("api", 2).key(api_key()));
    for text in [CLIENT, "ip:203.0.113.7"] {
        assert_eq!(call_from(&app, "192.0.2.1", "/", &[&format!("x-api-key: {text}")]).await.status, 200);
    }
    assert_eq!(budget(&app, "/", &[]).await, 2);
}

#[tokio::test]
async fn a_missing_key_falls_back_is_skipped_or_is_rejected() {
    for (missing, expected) in
        [(MissingKey::Ip, [200, 429]), (MissingKey::Skip, [200, 200]), (MissingKey::Reject, [400, 400])]
    {
        for headers in [&[][..], &["x-api-key: "]] {
            let app = in_memory(rule("api", 1).key(api_key()).missing_key(missing));
            assert_eq!(statuses(&app, &["/", "/"], headers).await, expected);
        }
    }
    let reply =
        call(&in_memory(rule("api", 1).key(api_key()).missing_key(MissingKey::Reject)), "/", &[]).await;
    assert!(reply.json()["detail"].as_str().unwrap().contains("x-api-key"));
}

#[tokio::test]
async fn a_second_value_is_no_way_out_of_a_budget() {
    let rules =
        Rules::builder().rule(rule("header", 1).key(api_key())).rule(rule("query", 9).key(KeyBy::query("k")));
    let app = in_memory(rules.build().unwrap());
    assert_eq!(call(&app, "/", &["x-api-key: made-up", "x-api-key: real"]).await.status, 400);
    assert_eq!(call(&app, "/?k=&k=real", &[]).await.status, 400);
    assert_eq!(statuses(&app, &["/", "/"], &["x-api-key: real", "x-api-key: real"]).await, [200, 429]);
}

#[tokio::test]
async fn nor_is_a_second_scheme() {
    let app = in_memory(rule("api", 1).key(KeyBy::bearer()));
    assert_eq!(
        call(&app, "/", &["authorization: Basic guess", "authorization: Bearer made-up"]).await.status,
        400
    );
}

#[tokio::test]
async fn the_route_key_is_a_template_and_never_the_raw_path() {
    let by_route = || rule("api", 1).key(KeyBy::route());
    assert_eq!(statuses(&in_memory(by_route()), &["/a", "/b"], &[]).await, [200, 429]);
    let route = tower_weir::Route::paths(["/users/{id}", "/posts/{id}"]);
    let app = in_memory(Rules::builder().route(route, by_route()).build().unwrap());
    assert_eq!(statuses(&app, &["/users/1", "/USERS/2", "/posts/1"], &[]).await, [200, 429, 200]);
}
