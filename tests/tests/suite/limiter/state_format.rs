//! `state-v1.jsonl` is what version 1 of the format stores, and never changes: every later release
//! must read it. Each line has a key, and in hex its string or the elements of its list.

use serde_json::Value;
use tower_weir::{Algorithm, Key, Limit, Limiter, ManualClock};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{START, Seen, clock};

fn counters() -> impl Iterator<Item = (Limit, Key)> {
    let long = Key::tuple([Key::route("/users/{id}"), Key::id("x".repeat(60))]);
    let keys = [
        Key::ip([203, 0, 113, 7]),
        Key::ip([0x2001, 0xdb8, 1, 2, 0, 0, 0, 9]),
        Key::secret("key"),
        Key::global(),
        long,
    ];
    let keys = keys.into_iter().chain([Key::tuple([Key::id("a b"), Key::route("/{id}")])]);
    ALGORITHMS.into_iter().zip(keys).flat_map(|(algorithm, key): (Algorithm, Key)| {
        let blocking = Limit::new("log in", quota(algorithm, 70, 60_000)).block_for(ms(900_000)).unwrap();
        [(Limit::new("api", quota(algorithm, 997, 60_000)), key.clone()), (blocking, key)]
    })
}

/// The traffic that made the fixture.
async fn history(limiter: &Limiter, clock: &ManualClock) {
    for (at, cost) in [(100, 7), (30_000, 41), (59_000, 13), (61_234, 69), (61_235, 300), (62_000, 70)] {
        clock.set(ms(START + at));
        for (limit, key) in counters() {
            let _ = limiter.reserve(&limit, &key, cost).await;
        }
    }
}

#[tokio::test]
async fn version_1_state_is_read_whole() {
    let (redis, clock) = (Redis::start(), clock());
    let bytes = |hex: &Value| -> Vec<u8> {
        let hex = hex.as_str().unwrap();
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    };
    for line in include_str!("../../../state-v1.jsonl").lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        let (command, values): (_, Vec<_>) = match line["list"].as_array() {
            Some(list) => ("RPUSH", list.iter().map(bytes).collect()),
            None => ("SET", vec![bytes(&line["string"])]),
        };
        redis::cmd(command)
            .arg(line["key"].as_str())
            .arg(values)
            .exec(&mut redis.connection().unwrap())
            .unwrap();
    }

    let (restored, witness) = (redis.limiter_at(&clock), patient().clock(clock.clone()).in_memory());
    history(&witness, &clock).await;
    for (at, cost) in [(62_000, 1), (62_001, 700), (90_500, 60), (119_500, 500), (122_500, 60), (962_000, 1)]
    {
        clock.set(ms(START + at));
        for (limit, key) in counters() {
            let charge = || [tower_weir::Charge::new(&limit, &key).cost(cost)];
            let (read, expected) = (restored.check_all(charge()).await, witness.check_all(charge()).await);
            assert_eq!(Seen::of(&read), Seen::of(&expected), "{limit:?} at {at}");
        }
    }
}
