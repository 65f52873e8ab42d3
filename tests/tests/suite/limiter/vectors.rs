//! `WEIR_VECTORS=FILE` runs another file. A relative path starts at the repository's root.

use std::path::Path;

use serde_json::Value;
use tower_weir::{Algorithm, Limit, Limiter, ManualClock, Quota};
use weir_tests::{Redis, ms, patient};

use super::{Seen, charge, clock};

async fn reproduce(limiter: Limiter, clock: ManualClock) {
    let file = std::env::var("WEIR_VECTORS").unwrap_or_else(|_| "tests/vectors.jsonl".to_owned());
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)).unwrap();
    let mut steps = 0;
    for (line, case) in (1..).zip(text.lines()).filter(|(_, case)| !case.trim().is_empty()) {
        let case: Value = serde_json::from_str(case).unwrap();
        let rate =
            Quota::new(case["limit"].as_u64().unwrap(), ms(case["period_ms"].as_u64().unwrap())).unwrap();
        let quota = match (case["algorithm"].as_str().unwrap().parse().unwrap(), case["burst"].as_u64()) {
            (Algorithm::TokenBucket, Some(burst)) => rate.token_bucket(burst),
            (Algorithm::LeakyBucket, Some(burst)) => rate.leaky_bucket(burst),
            (algorithm, _) => rate.with_algorithm(algorithm),
        };
        let limit = Limit::new(format!("line-{line}"), quota.unwrap());
        for step in case["steps"].as_array().unwrap() {
            let number = |field: usize| step[field].as_u64().unwrap();
            clock.set(ms(number(0)));
            let expected = Seen {
                allowed: step[2].as_bool().unwrap(),
                delay: ms(number(6)),
                limits: vec![(number(3), step[4].as_u64().map(ms), ms(number(5)), None)],
            };
            assert_eq!(
                Seen::of(&charge(&limiter, &limit, number(1)).await),
                expected,
                "line {line}, step {step}"
            );
            steps += 1;
        }
    }
    assert!(steps > 0, "the file has no steps");
}

#[tokio::test]
async fn memory_reproduces_the_vectors() {
    let clock = clock();
    reproduce(patient().clock(clock.clone()).in_memory(), clock).await;
}

#[tokio::test]
async fn redis_reproduces_the_vectors() {
    let (redis, clock) = (Redis::start(), clock());
    reproduce(redis.limiter_at(&clock), clock).await;
}
