//! `peek` and `reset` on a layer.

use axum::response::IntoResponse;
use http::{StatusCode, request::Parts};
use tower_weir::{Charge, Key, KeyBy, MissingKey, Mode, PeerAddr, Quota, RateLimitLayer, Route, Rules};
use weir_tests::{
    Logs, ms, patient,
    web::{Reply, call, request},
};

use super::{Bench, axum_extractors::by_user, budget, echo, rule, statuses};
use crate::limiter::says;

fn head(line: &str, headers: &[&str]) -> Parts {
    let (mut head, _) = request(line, headers).into_parts();
    head.extensions.insert(PeerAddr::new(([203, 0, 113, 7], 1).into()));
    head
}

fn layer(bench: &Bench) -> RateLimitLayer {
    let plan = rule("plan", 2).key(by_user(&Default::default())).quota_async_fn(|request| {
        let plan = request.headers.get("x-plan").map(|plan| plan.to_str().unwrap().parse::<Quota>());
        async { plan.transpose() }
    });
    let rules = Rules::builder()
        .rule(rule("default", 9))
        .rule(rule("trial", 9).mode(Mode::Shadow))
        .route(Route::paths(["/api"]).replaces(["default"]), plan)
        .exempt_paths(["/health"]);
    bench.layer(rules.build().unwrap())
}

#[tokio::test]
async fn peek_gives_every_enforced_limit_that_the_request_would_meet_and_charges_none() {
    let (bench, pro) = (Bench::new(), ["x-user: alice", "x-plan: 5/h"]);
    let layer = layer(&bench);
    call(&echo().layer(layer.clone()), "/api", &pro).await;
    let peek = async |line, headers: &[&str]| {
        serde_json::to_value(layer.peek(&head(line, headers)).await.unwrap()).unwrap()
    };
    for _ in 0..2 {
        let usages = peek("/api", &pro).await;
        assert_eq!(
            (&usages[0]["quota"], &usages[0]["remaining"], &usages[1]),
            (&"5/h".into(), &4.into(), &().into())
        );
    }
    assert_eq!(peek("/", &pro).await[0]["limit"], "default");
    assert_eq!(peek("/health", &pro).await.to_string(), "[]");
    assert!(peek("/api", &["x-user: alice", "x-plan: unlimited"]).await[0]["remaining"].is_null());
    assert_eq!(layer.peek(&head("/api", &["x-user: alice", "x-plan: ?"])).await.unwrap_err().status(), 503);
}

#[tokio::test]
async fn reset_clears_the_very_counter_of_the_requests_plan_from_any_route() {
    let (bench, alice, bob) =
        (Bench::new(), ["x-user: alice", "x-plan: 3/h"], ["x-user: bob", "x-plan: 3/h"]);
    let layer = layer(&bench);
    let app = echo().layer(layer.clone());
    assert_eq!([budget(&app, "/api", &alice).await, budget(&app, "/api", &bob).await], [3, 3]);
    layer.reset(&head("/elsewhere", &alice), "plan").await.unwrap();
    assert_eq!([budget(&app, "/api", &alice).await, budget(&app, "/api", &bob).await], [3, 0]);

    let (logs, error) = (Logs::capture(), layer.reset(&head("/", &alice), "plna").await.unwrap_err());
    assert!(error.status() == 500 && error.to_string().contains("did you mean \"plan\""), "{error}");
    assert_eq!(logs.count("did you mean"), 1);
}

#[tokio::test]
async fn a_question_fails_when_it_cannot_be_answered_and_is_not_traffic() {
    let logs = Logs::capture();
    let by_token =
        |missing_key| Bench::new().layer(rule("api", 1).key(KeyBy::bearer()).missing_key(missing_key));
    assert_eq!(by_token(MissingKey::Reject).peek(&head("/", &[])).await.unwrap_err().status(), 400);
    let skipping = by_token(MissingKey::Skip);
    for _ in 0..20 {
        assert!(skipping.peek(&head("/", &[])).await.unwrap().is_empty());
    }
    assert_eq!(logs.text(), "");

    let layer = RateLimitLayer::new(crate::outages::without_redis(patient()), rule("api", 1));
    assert!(layer.peek(&head("/", &[])).await.unwrap_err().denied().unwrap().store_error().is_some());
    assert_eq!(layer.reset(&head("/", &[]), "api").await.unwrap_err().status(), 503);
}

#[derive(Clone)]
struct Account;

impl axum::extract::FromRequestParts<()> for Account {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self, Self::Rejection> {
        match request.headers.get("x-fails") {
            Some(status) => Err((StatusCode::from_bytes(status.as_bytes()).unwrap(), "no account")),
            None => Ok(Self),
        }
    }
}

#[tokio::test]
async fn only_a_4xx_of_an_extractor_is_a_guess_and_a_question_gets_the_rejection() {
    let bench = Bench::new();
    let layer = bench.layer(rule("api", 2).key(KeyBy::extractor((), |_: &Account| Key::id(1))));
    let app = echo().layer(layer.clone());
    assert_eq!(statuses(&app, &["/"; 4], &["x-fails: 503"]).await, [503; 4]);
    assert_eq!(statuses(&app, &["/"; 3], &["x-fails: 401"]).await, [401, 401, 429]);
    let guess = head("/", &["x-fails: 401"]);
    for rejection in [layer.peek(&guess).await.unwrap_err(), layer.reset(&guess, "api").await.unwrap_err()] {
        assert_eq!(rejection.status(), 401);
        assert_eq!(Reply::read(rejection.into_response()).await.body, "no account");
    }
    assert_eq!(call(&app, "/", &["x-fails: 401"]).await.status, 429);
}

#[tokio::test]
async fn a_rules_limit_names_the_keys_real_counter_or_says_how_to() {
    let (bench, plan, [ann, bob]) = (Bench::new(), Quota::per_hour(3), ["ann", "bob"].map(Key::secret));
    let rule = rule("api", 9)
        .key(KeyBy::bearer())
        .quota_for(ann.clone(), Quota::per_day(2))
        .quota_fn(move |_| Some(plan));
    let (app, limiter, limit) = (bench.app(rule.clone()), &bench.limiter, rule.limit());
    let budget = async |name: &str| budget(&app, "/", &[&format!("authorization: Bearer {name}")]).await;
    assert_eq!([budget("ann").await, budget("bob").await], [2, 3]);

    let fix = ["with_quota(plan)"];
    says(limiter.peek(limit, &bob).await, &fix);
    says(limiter.reset(limit, &bob).await, &fix);
    says(limiter.block(limit, &bob, ms(1000)).await, &fix);
    says(limiter.refund([Charge::new(limit, &bob)]).await, &fix);
    assert_eq!(limiter.peek(limit, &ann).await.unwrap().used(), 2);
    limiter.reset(&limit.with_quota(plan), &ann).await.unwrap();
    limiter.reset(&limit.with_quota(plan), &bob).await.unwrap();
    assert_eq!([budget("ann").await, budget("bob").await], [2, 3]);
}
