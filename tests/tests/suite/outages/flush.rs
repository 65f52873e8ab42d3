//! Usage that is pending at the exit reaches Redis or the log.

use tower_weir::{Key, Limit, Limiter, Quota};
use weir_tests::{Fault, Logs, Redis, Relay, ms};

use super::{has_caught_up, hasty, knows_of_outage};
use crate::limiter::{charge, key, used};

const USAGE_LINE: &str = "usage has not reached Redis";

fn month() -> Limit {
    Limit::new("tokens", Quota::per_month(1_000_000))
}

async fn cut_off(redis: &Redis) -> (Limiter, Relay) {
    let relay = Relay::start(redis.port, Fault::Down);
    let limiter = hasty(relay.url());
    knows_of_outage(&limiter).await;
    (limiter, relay)
}

#[tokio::test]
async fn flush_waits_out_an_outage_for_billing_usage() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let (limiter, relay) = cut_off(&redis).await;
    charge(&limiter, &month(), 7).await.unwrap();
    let end_outage = async {
        tokio::time::sleep(ms(4000)).await;
        relay.set(Fault::None);
    };
    tokio::join!(limiter.flush(), end_outage);
    drop(limiter);
    assert_eq!((used(&redis.limiter(), &month()).await, logs.count(USAGE_LINE)), (7, 0));
}

#[tokio::test]
async fn flush_for_lists_what_is_left_and_the_limiter_still_sends_it() {
    let redis = Redis::start();
    let (limiter, relay) = cut_off(&redis).await;
    charge(&limiter, &month(), 7).await.unwrap();
    let error = limiter.flush_for(ms(50)).await.unwrap_err();
    let [usage] = error.usage() else { panic!("{error}") };
    assert_eq!((usage.limit().name(), usage.key(), usage.units()), ("tokens", &key(), 7));
    assert!(error.to_string().contains("7 units of id:alice"), "{error}");

    relay.set(Fault::None);
    limiter.flush_for(weir_tests::PATIENCE).await.unwrap();
    assert_eq!(used(&redis.limiter(), &month()).await, 7);
}

#[tokio::test]
async fn a_limiter_that_is_dropped_logs_a_line_for_every_key() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let (limiter, _relay) = cut_off(&redis).await;
    for key in (0..1000).map(Key::id) {
        limiter.check(&month(), &key).await.unwrap();
    }
    drop(limiter);
    weir_tests::until("it has logged them", async || logs.count(USAGE_LINE) == 1000).await;
}

#[tokio::test]
async fn a_flood_of_new_keys_leaves_room_for_known_customers_and_the_rest_is_logged() {
    const FLOOD: u64 = 30_000;
    let (redis, logs) = (Redis::start(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = Limiter::builder().timeout(ms(400)).max_memory(16 << 20).redis(relay.url()).unwrap();
    let customers = Vec::from_iter((0..200).map(|n| Key::id(format!("customer{n}"))));
    let limit = month();
    for key in &customers {
        limiter.check(&limit, key).await.unwrap();
    }
    has_caught_up(&limiter).await;
    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    for key in (0..FLOOD).map(Key::id).chain(customers.iter().cycle().take(10_000).cloned()) {
        limiter.check(&limit, &key).await.unwrap();
    }
    relay.set(Fault::None);
    has_caught_up(&limiter).await;

    let reader = redis.limiter();
    for key in &customers {
        assert_eq!(reader.peek(&limit, key).await.unwrap().used(), 51);
    }
    let logged = logs.count(USAGE_LINE);
    assert!(logged > 0 && logs.text().contains("`max_memory`"));
    let billed = redis.keys().iter().filter(|name| name.ends_with(":bill")).count();
    assert_eq!(billed + logged, 200 + FLOOD as usize);
}
