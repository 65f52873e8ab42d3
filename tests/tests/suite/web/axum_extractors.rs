use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{
    Extension, Router,
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};
use tower_weir::{ClientAddress, ClientIp, Key, KeyBy, MissingKey, Mode, Quota, Rule, Rules};
use weir_tests::web::{CLIENT, call, call_from};

use super::{Bench, budget, rule};

#[derive(Clone)]
pub struct User(pub String);

/// How often the extractor has run.
type Runs = Arc<AtomicUsize>;

impl FromRequestParts<Runs> for User {
    type Rejection = (StatusCode, [(&'static str, &'static str); 1], &'static str);

    async fn from_request_parts(request: &mut Parts, runs: &Runs) -> Result<Self, Self::Rejection> {
        runs.fetch_add(1, SeqCst);
        tokio::task::yield_now().await;
        let name = request.headers.get("x-user").map(|name| Self(name.to_str().unwrap().to_owned()));
        name.ok_or((StatusCode::UNAUTHORIZED, [("www-authenticate", "Bearer")], "who are you?"))
    }
}

pub fn by_user(runs: &Runs) -> KeyBy {
    KeyBy::extractor(runs.clone(), |user: &User| Key::id(&user.0))
}

fn greeter() -> Router {
    Router::new()
        .fallback(async |user: Option<Extension<User>>| user.map_or("nobody".to_owned(), |user| user.0.0))
}

#[tokio::test]
async fn it_runs_once_for_all_rules_and_layers_and_everything_after_it_sees_its_value() {
    let (bench, runs) = (Bench::new(), Runs::default());
    let is = |name: &'static str| move |request: &Parts| request.extensions.get::<User>().unwrap().0 == name;
    let plans = rule("plan", 2).key(by_user(&runs)).skip_if(is("admin"));
    let plans = plans.quota_fn(move |request| is("pro")(request).then(|| Quota::per_minute(4)));
    let pair = rule("pair", 100).key(KeyBy::tuple([by_user(&runs), KeyBy::ip()]));
    let app = greeter()
        .layer(bench.layer(Rules::builder().rule(plans).rule(pair).build().unwrap()))
        .layer(bench.layer(rule("outer", 100).key(by_user(&runs))));

    assert_eq!((call(&app, "/", &["x-user: alice"]).await.body.as_str(), runs.load(SeqCst)), ("alice", 1));
    for (user, admitted) in [("alice", 1), ("pro", 4), ("admin", 50)] {
        assert_eq!(budget(&app, "/", &[&format!("x-user: {user}")]).await, admitted, "{user}");
    }
}

#[tokio::test]
async fn a_rejected_request_is_counted_by_address_and_gets_the_extractors_response() {
    for missing_key in [MissingKey::Ip, MissingKey::Skip, MissingKey::Reject] {
        let bench = Bench::new();
        let layer = bench.layer(rule("api", 2).key(by_user(&Runs::default())).missing_key(missing_key));
        let app = greeter().layer(layer.on_rejected(|rejection, _| rejection.status()));
        let reply = call(&app, "/", &[]).await;
        assert_eq!(
            (reply.status, &*reply.body, reply.header("www-authenticate")),
            (401, "who are you?", "Bearer")
        );
        assert_eq!(reply.header("ratelimit-remaining"), "1");
        assert_eq!(bench.redis.keys(), [format!("rl:v1:{{ip:{CLIENT}}}:api:sw60000")]);
        assert_eq!([call(&app, "/", &[]).await.status, call(&app, "/", &[]).await.status], [401, 429]);
    }
}

#[tokio::test]
async fn a_rejection_holds_whatever_else_is_wrong_and_is_refunded_by_its_status() {
    let key = KeyBy::tuple([KeyBy::cookie("id"), by_user(&Runs::default())]);
    let bench = Bench::new();
    let app = greeter().layer(bench.layer(rule("api", 2).key(key).count_statuses([StatusCode::OK])));
    for _ in 0..5 {
        assert_eq!(call(&app, "/", &["cookie: id=1; id=2"]).await.status, 401);
    }
    let without_redis = crate::outages::without_redis(weir_tests::patient());
    let app = greeter()
        .layer(tower_weir::RateLimitLayer::new(without_redis, rule("api", 2).key(by_user(&Runs::default()))));
    assert_eq!(call(&app, "/", &[]).await.status, 401);
}

#[tokio::test]
async fn a_rule_that_is_not_enforced_still_gives_the_handler_its_user_and_rejects_nobody() {
    let (bench, runs) = (Bench::new(), Runs::default());
    let api = || rule("api", 0).key(by_user(&runs));
    let exempt = Rules::builder().exempt_ips([CLIENT]).rule(api()).build().unwrap();
    for rules in [api().mode(Mode::Off).into(), api().mode(Mode::Shadow).into(), exempt] {
        let app = greeter().layer(bench.layer(rules));
        assert_eq!(call(&app, "/", &["x-user: alice"]).await.body, "alice");
        assert_eq!(call(&app, "/", &[]).await.body, "nobody");
    }

    let rules = Rules::builder().exempt_paths(["/api/health"]).route("/api/{*rest}", api()).build().unwrap();
    let (app, before) = (greeter().layer(bench.layer(rules)), runs.load(SeqCst));
    for path in ["/api/health", "/other"] {
        assert_eq!((call(&app, path, &["x-user: alice"]).await.status, runs.load(SeqCst)), (200, before));
    }
}

#[tokio::test]
async fn an_extractor_may_find_no_key() {
    let key = KeyBy::extractor(Runs::default(), |user: &User| (user.0 != "guest").then(|| Key::id(&user.0)));
    let app = super::in_memory(Rule::new("api", Quota::per_minute(1)).key(key).missing_key(MissingKey::Skip));
    assert_eq!(
        [budget(&app, "/", &["x-user: guest"]).await, budget(&app, "/", &["x-user: alice"]).await],
        [50, 1]
    );
}

#[tokio::test]
async fn the_clients_address_is_the_layers_or_else_by_an_extension_or_else_the_peer() {
    let (bench, client_ip) = (Bench::new(), ClientIp::behind(["10.0.0.1"]).unwrap());
    let shows = || Router::new().fallback(async |ClientAddress(ip): ClientAddress| ip.to_string());
    let trusting = || Rules::builder().client_ip(client_ip.clone()).exempt_paths(["/exempt"]);
    let by_extractor =
        rule("own", 9).key(KeyBy::extractor((), |ClientAddress(ip): &ClientAddress| Key::ip(*ip)));
    let cases = [
        (shows().layer(bench.layer(trusting().rule(by_extractor).build().unwrap())), "192.0.2.1"),
        (shows().layer(Extension(client_ip.clone())), "192.0.2.1"),
        (shows().layer(bench.layer(rule("api", 9))), "10.0.0.1"),
        (shows(), "10.0.0.1"),
    ];
    for (app, expected) in cases {
        for path in ["/", "/exempt"] {
            assert_eq!(
                call_from(&app, "10.0.0.1", path, &["x-forwarded-for: 192.0.2.1"]).await.body,
                expected
            );
        }
    }
    assert!(bench.redis.keys().contains(&"rl:v1:{ip:192.0.2.1}:own:sw60000".to_owned()));
}
