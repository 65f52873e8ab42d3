//! A lookup that fails or hangs neither switches its limit off nor refuses a paying customer.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::SeqCst},
};

use tower::ServiceExt;
use tower_weir::{FailurePolicy, Key, KeyBy, Limit, Quota, Route, Rule, Rules};
use weir_tests::{
    ms,
    web::{call, request},
};

use super::has_caught_up;
use crate::web::{Bench, budget, in_memory, rule};

const FAILS: u8 = 1;
const HANGS: u8 = 2;

/// The free plan is 3 a month, and the database gives everybody 20 while it works.
fn plans() -> (Rule, Arc<AtomicU8>) {
    let database = Arc::new(AtomicU8::new(0));
    let state = database.clone();
    let limit = Limit::new("plan", Quota::per_month(3));
    let rule =
        Rule::from(limit).key(KeyBy::header_id("x-tenant".parse().unwrap())).quota_async_fn(move |_| {
            let state = state.load(SeqCst);
            async move {
                match state {
                    FAILS => Err("the database is unavailable"),
                    HANGS => std::future::pending().await,
                    _ => Ok(Some(Quota::per_month(20))),
                }
            }
        });
    (rule.lookup_timeout(ms(20)), database)
}

async fn used(bench: &Bench, tenant: &str) -> u64 {
    bench.limiter.peek(&Limit::new("plan", Quota::per_month(99)), &Key::id(tenant)).await.unwrap().used()
}

#[tokio::test]
async fn a_key_keeps_its_last_quota_and_is_counted_in_redis() {
    for fault in [FAILS, HANGS] {
        let (bench, (plan, database)) = (Bench::new(), plans());
        let app = bench.app(
            Rules::builder()
                .rule(rule("default", 2))
                .route(Route::any().replaces(["default"]), plan)
                .build()
                .unwrap(),
        );
        call(&app, "/", &["x-tenant: acme"]).await;
        database.store(fault, SeqCst);
        assert_eq!(budget(&app, "/", &["x-tenant: acme"]).await, 19);
        assert_eq!(used(&bench, "acme").await, 20);
        assert_eq!(bench.limiter.health().problems()[0].reason(), "lookup");
    }
}

#[tokio::test]
async fn usage_under_an_unknown_plan_waits_for_the_plan() {
    let (bench, (plan, database)) = (Bench::new(), plans());
    let paid = Limit::new("plan", Quota::per_month(20));
    bench.limiter.reserve(&paid, &Key::id("acme"), 10).await.unwrap();
    let app = bench.app(plan);
    let working = database.swap(FAILS, SeqCst);
    assert_eq!(budget(&app, "/", &["x-tenant: acme"]).await, 3);
    assert_eq!((used(&bench, "acme").await, bench.limiter.health().owed()), (10, 1));

    database.store(working, SeqCst);
    assert_eq!(budget(&app, "/", &["x-tenant: acme"]).await, 7);
    has_caught_up(&bench.limiter).await;
    assert_eq!(used(&bench, "acme").await, 20);
}

#[tokio::test]
async fn usage_whose_plan_never_comes_is_sent_under_the_rules_own_quota() {
    let (bench, (plan, database)) = (Bench::new(), plans());
    database.store(FAILS, SeqCst);
    assert_eq!(budget(&bench.app(plan), "/", &["x-tenant: acme"]).await, 3);
    bench.clock.advance(weir_tests::ms(30_000));
    has_caught_up(&bench.limiter).await;
    assert_eq!(used(&bench, "acme").await, 3);
}

#[tokio::test]
async fn slots_under_a_guessed_quota_are_not_reported_to_redis() {
    let bench = Bench::new();
    let rule = Rule::from(Limit::new("calls", Quota::concurrent(1)))
        .key(KeyBy::global())
        .quota_async_fn(|_| async { Err::<Option<Quota>, _>("the database is unavailable") });
    // The response holds the slot until its body has been read.
    let response = bench.app(rule).oneshot(request("/", &[])).await.unwrap();
    assert_eq!(response.status(), 200);
    bench.limiter.flush().await;
    assert_eq!(bench.redis.get::<Vec<String>>("KEYS *calls*"), [""; 0]);
}

#[tokio::test]
async fn a_live_override_needs_no_lookup() {
    let (bench, (plan, database)) = (Bench::new(), plans());
    bench.limiter.set_override(plan.limit(), &Key::id("acme"), Quota::per_month(7), None).await.unwrap();
    database.store(FAILS, SeqCst);
    assert_eq!(budget(&bench.app(plan), "/", &["x-tenant: acme"]).await, 7);
}

#[tokio::test]
async fn open_and_closed_do_not_use_the_last_quota() {
    for (policy, admitted, status) in [(FailurePolicy::Open, 50, 200), (FailurePolicy::Closed, 0, 503)] {
        let (plan, database) = plans();
        let app = in_memory(plan.on_failure(policy));
        call(&app, "/", &["x-tenant: acme"]).await;
        database.store(FAILS, SeqCst);
        let statuses = crate::web::statuses(&app, &["/"; 50], &["x-tenant: acme"]).await;
        assert_eq!(
            (statuses.iter().filter(|status| **status == 200).count(), statuses[49]),
            (admitted, status)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_has_two_seconds_by_default() {
    let never = KeyBy::from_async_fn(|_| std::future::pending::<std::io::Result<Option<Key>>>());
    let (app, start) = (in_memory(rule("api", 1).key(never)), tokio::time::Instant::now());
    assert_eq!([call(&app, "/", &[]).await.status, call(&app, "/", &[]).await.status], [200, 429]);
    assert_eq!(start.elapsed().as_secs(), 4);
}
