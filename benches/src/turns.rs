//! Slots in a fleet: a client that goes from instance to instance, waiters that take turns, and a stall.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_weir::{FailurePolicy, Key, Limit, Limiter, Quota};
use weir_tests::{Fault, Redis, Relay, ms};

use crate::load::{quantile, table};

async fn instance(redis: &Redis, distance: u64) -> (Limiter, Relay) {
    let relay = Relay::start(redis.port, Fault::Distance(ms(distance)));
    let limiter = Limiter::redis(relay.url()).unwrap();
    while limiter.ping().await.is_err() {}
    (limiter, relay)
}

fn slots(count: u32) -> Limit {
    Limit::new("streams", Quota::concurrent(count)).on_failure(FailurePolicy::Closed)
}

pub async fn run() {
    let redis = Redis::start();
    table(
        "One request at a time, to two instances in turn",
        "ms each way to Redis | refused of 200 | a true 429, median ms | longest",
    );
    for distances in [[0, 0], [0, 4], [0, 20], [10, 20], [20, 20]] {
        one_at_a_time(&redis, distances).await;
    }
    table(
        "Two instances wait for one slot, 100 ms a turn",
        "ms each way to Redis | turns of each | slot in use",
    );
    for distances in [[0, 0], [0, 20]] {
        take_turns(&redis, distances).await;
    }
    table(
        "3 slots, 64 callers, Redis stalls for 0.3 s",
        "ms until three are in flight again, median of 9 | longest",
    );
    let mut times = Vec::new();
    for _ in 0..9 {
        times.push(stall(&redis).await.as_secs_f64() * 1000.0);
    }
    println!("| {:.0} | {:.0} |", quantile(&mut times, 0.5), quantile(&mut times, 1.0));
}

async fn one_at_a_time(redis: &Redis, distances: [u64; 2]) {
    let instances = join_all(distances.map(|distance| instance(redis, distance))).await;
    let (limit, key, mut refused, mut times) = (slots(1), Key::id(fastrand::u64(..)), 0, Vec::new());
    for turn in 0..200 {
        refused += u32::from(instances[turn % 2].0.acquire(&limit, &key).await.is_err());
    }
    for turn in 0..20 {
        let key = Key::id(fastrand::u64(..));
        let (_held, start) = (instances[turn % 2].0.acquire(&limit, &key).await.unwrap(), Instant::now());
        instances[1 - turn % 2].0.acquire(&limit, &key).await.unwrap_err();
        times.push(start.elapsed().as_secs_f64() * 1000.0);
    }
    println!(
        "| {distances:?} | {refused} | {:.0} | {:.0} |",
        quantile(&mut times, 0.5),
        quantile(&mut times, 1.0)
    );
}

async fn take_turns(redis: &Redis, distances: [u64; 2]) {
    let instances = join_all(distances.map(|distance| instance(redis, distance))).await;
    let (limit, key, start) = (slots(1), Key::id(fastrand::u64(..)), Instant::now());
    let (turns, in_use) = ([Cell::new(0), Cell::new(0)], Cell::new(Duration::ZERO));
    let work = async |n: usize| {
        while start.elapsed() < ms(10_000) {
            let (_slot, began) =
                (instances[n % 2].0.until_ready(&limit, &key).await.unwrap(), Instant::now());
            sleep(ms(100)).await;
            turns[n % 2].update(|turns| turns + 1);
            in_use.update(|time| time + began.elapsed());
        }
    };
    join_all((0..8).map(work)).await;
    let share = in_use.get().div_duration_f64(start.elapsed());
    println!("| {distances:?} | {:?} | {:.0}% |", turns.map(Cell::into_inner), share * 100.0);
}

async fn stall(redis: &Redis) -> Duration {
    let ((limiter, relay), limit, key) = (instance(redis, 1).await, slots(3), Key::id(fastrand::u64(..)));
    let (in_flight, back, whole) = (Cell::new(0), Cell::new(None::<Instant>), Cell::new(None));
    let work = async |_| {
        while whole.get().is_none() {
            let Ok(_slot) = limiter.acquire(&limit, &key).await else {
                sleep(ms(1)).await;
                continue;
            };
            in_flight.update(|count| count + 1);
            whole.set(whole.get().or(back.get().filter(|_| in_flight.get() == 3).map(|back| back.elapsed())));
            sleep(ms(20)).await;
            in_flight.update(|count| count - 1);
        }
    };
    let disturb = async {
        sleep(ms(200)).await;
        relay.set(Fault::Freeze);
        sleep(ms(300)).await;
        relay.set(Fault::Distance(ms(1)));
        back.set(Some(Instant::now()));
    };
    tokio::join!(join_all((0..64).map(work)), disturb);
    whole.get().unwrap()
}
