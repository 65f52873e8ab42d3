//! Old and new instances share one Redis during an upgrade, so each must read what the other writes.
//!
//! The two files in `tests/released` were written by the first release, and never change. In both, a
//! state is a string in hex, or the elements of a list.

use serde_json::{Value, json};
use tower_weir::{Algorithm, Charge, Key, Limit, Limiter, ManualClock};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{START, Seen, clock, key};

const STATES: &str = include_str!("../../../released/state-v1.jsonl");
const WRITES: &str = include_str!("../../../released/writes-v1.txt");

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
    for line in STATES.lines() {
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
            let charge = || [Charge::new(&limit, &key).cost(cost)];
            let (read, expected) = (restored.check_all(charge()).await, witness.check_all(charge()).await);
            assert_eq!(Seen::of(&read), Seen::of(&expected), "{limit:?} at {at}");
        }
    }
}

/// The keys in order, without the records of blocks, which version 1 neither writes nor reads.
fn counter_names(redis: &Redis) -> Vec<String> {
    let mut names = redis.keys();
    names.retain(|name| !name.contains("}:block="));
    names.sort();
    names
}

/// What Redis holds under `name`, as a line of `state-v1.jsonl`.
fn stored(redis: &Redis, name: &str) -> Value {
    let hex = |bytes: Vec<u8>| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    match redis.try_get(&format!("GET {name}")) {
        Ok(string) => json!({ "key": name, "string": hex(string) }),
        Err(_) => {
            let list: Vec<Vec<u8>> = redis.get(&format!("LRANGE {name} 0 -1"));
            json!({ "key": name, "list": Vec::from_iter(list.into_iter().map(hex)) })
        }
    }
}

#[tokio::test]
async fn the_same_traffic_writes_the_keys_and_bytes_of_version_1() {
    let (redis, clock) = (Redis::start(), clock());
    history(&redis.limiter_at(&clock), &clock).await;
    let names = counter_names(&redis);
    let written: Vec<Value> = names.iter().map(|name| stored(&redis, name)).collect();
    let released: Vec<Value> = STATES.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(written, released);
}

#[tokio::test]
async fn every_kind_of_write_stores_the_bytes_of_version_1() {
    // The time, how many equal requests come at once, their cost, and what the first is settled at.
    let steps = [
        (0, 1, 1, None),
        (1, 3, 1, None),
        (400, 1, 2, Some(0)),
        (950, 1, 1, Some(4)),
        (20_000, 9, 1, None),
        (10_000, 1, 1, None),
        (60_000, 2, 2, Some(1)),
        (61_500, 1, 900, None),
        (61_501, 40, 3, None),
        (100_000, 1, 1, None),
        (500_000, 1, 3, Some(2000)),
        (900_000, 1, 1, None),
    ];
    let (redis, clock) = (Redis::start(), clock());
    let mut lines = Vec::new();
    for algorithm in ALGORITHMS {
        let small = Limit::new("small", quota(algorithm, 10, 60_000));
        let blocking = small.clone().block_for(ms(70_000)).unwrap();
        for limit in [small, blocking, Limit::new("large", quota(algorithm, 997, 60_000))] {
            redis.run("FLUSHALL");
            let (limiter, key) = (redis.limiter_at(&clock), key());
            for (at, requests, cost, settled) in steps {
                clock.set(ms(START + at));
                let reserve = (0..requests).map(|_| limiter.reserve(&limit, &key, cost));
                let results = futures_util::future::join_all(reserve).await;
                if let (Ok(reservation), Some(cost)) = (&results[0], settled) {
                    reservation.settle(cost);
                }
                // The answer comes after the settlement has run.
                limiter.peek(&limit, &key).await.unwrap();
                let state = stored(&redis, &counter_names(&redis)[0]);
                lines.push(format!("{algorithm} {at} {}", state.get("string").unwrap_or(&state["list"])));
            }
        }
    }
    assert_eq!(lines.len(), WRITES.lines().count());
    for (number, (written, released)) in (1..).zip(lines.iter().zip(WRITES.lines())) {
        assert_eq!(written, released, "line {number}");
    }
}
