//! Under the default policy, a key keeps its usage and its block through an outage.

use std::time::Duration;

use futures_util::future::join_all;
use tower_weir::{Algorithm, Charge, DecidedBy, Key, Limit, Limiter, Quota, RedisConfig};
use weir_tests::{Cluster, Fault, Logs, Redis, Relay, Sentinels, ms, patient, quota, until};

use super::{
    connections::{as_weir, minimal_acl},
    has_caught_up, knows_of_outage,
};
use crate::limiter::{DAY, START, burst, charge, clock, key, remaining, spent};

const HOUR: Duration = Duration::from_secs(3600);

fn month() -> Limit {
    Limit::new("plan", Quota::per_month(10))
}

fn login() -> Limit {
    Limit::new("login", "2/15min".parse().unwrap()).block_for(HOUR).unwrap()
}

/// An instance whose way to Redis can be cut, and one that always reaches it.
struct Pair {
    redis: Redis,
    relay: Relay,
    clock: tower_weir::ManualClock,
    limiter: Limiter,
    other: Limiter,
}

impl Pair {
    fn start() -> Self {
        let (redis, clock) = (Redis::start(), clock());
        let relay = Relay::start(redis.port, Fault::None);
        Self {
            limiter: patient().clock(clock.clone()).redis(relay.url()).unwrap(),
            other: redis.limiter_at(&clock),
            redis,
            relay,
            clock,
        }
    }

    async fn cut(&self) {
        self.relay.set(Fault::Down);
        knows_of_outage(&self.limiter).await;
    }

    async fn reconnect(&self) {
        self.relay.set(Fault::None);
        has_caught_up(&self.limiter).await;
    }
}

#[tokio::test]
async fn a_blocked_login_and_a_spent_month_stay_refused_however_redis_fails() {
    for fault in ["SHUTDOWN NOSAVE", "CONFIG SET maxmemory 1", "CONFIG SET requirepass other"] {
        let (redis, clock) = (Redis::start(), clock());
        let limiter = redis.limiter_at(&clock);
        assert_eq!(
            [burst(&limiter, &login(), &key(), 3).await, burst(&limiter, &month(), &key(), 10).await],
            [2, 10]
        );
        let mut connection = redis.connection().unwrap();
        let _ = redis::Cmd::new().arg(Vec::from_iter(fault.split(' '))).exec(&mut connection);
        let _ = redis::cmd("CLIENT").arg(&["KILL", "TYPE", "normal"]).exec(&mut connection);
        knows_of_outage(&limiter).await;
        // By now the logins that were counted no longer do, and only the block is left.
        clock.advance(HOUR / 2);
        assert_eq!(
            [burst(&limiter, &login(), &key(), 200).await, burst(&limiter, &month(), &key(), 200).await],
            [0, 0],
            "{fault}"
        );
        assert_eq!(burst(&limiter, &month(), &Key::id("honest"), 200).await, 10, "{fault}");
    }
}

#[tokio::test]
async fn what_was_admitted_and_settled_in_an_outage_reaches_redis() {
    let pair = Pair::start();
    let (limiter, before) = (&pair.limiter, pair.limiter.reserve(&month(), &key(), 2).await.unwrap());
    pair.cut().await;
    assert_eq!(burst(limiter, &month(), &key(), 3).await, 3);
    let during = limiter.reserve(&month(), &key(), 5).await.unwrap();
    assert!(charge(limiter, &month(), 1).await.is_err());
    during.settle_and_wait(2).await.unwrap_err();
    assert_eq!(charge(limiter, &month(), 4).await.unwrap_err().usages().next().unwrap().used(), 7);
    before.settle(3);
    limiter.record([Charge::new(&month(), &key())]).await.unwrap_err();
    assert_eq!(charge(limiter, &month(), 2).await.unwrap_err().usages().next().unwrap().used(), 9);
    assert_eq!((limiter.health().owed(), remaining(&pair.other, &month()).await), (1, 8));

    pair.reconnect().await;
    assert_eq!(remaining(&pair.other, &month()).await, 1);
}

#[tokio::test]
async fn pending_usage_goes_ahead_of_the_first_request_afterwards() {
    let pair = Pair::start();
    pair.cut().await;
    let (limit, keys) = (Limit::new("plan", Quota::per_month(1)), Vec::from_iter((0..20_000).map(Key::id)));
    for key in &keys {
        pair.limiter.check(&limit, key).await.unwrap();
    }
    pair.relay.set(Fault::None);
    until("Redis is back", async || pair.limiter.ping().await.is_ok()).await;
    let results =
        futures_util::future::join_all(keys.iter().map(|key| pair.limiter.check(&limit, key))).await;
    assert!(results.iter().all(Result::is_err));
}

#[tokio::test]
async fn a_charge_that_may_have_run_is_not_sent_again() {
    let pair = Pair::start();
    charge(&pair.limiter, &month(), 1).await.unwrap();
    pair.relay.set(Fault::Cut);
    let allowed = charge(&pair.limiter, &month(), 4).await.unwrap();
    assert!(allowed.is_in_doubt() && allowed.remaining() == Some(5));
    pair.reconnect().await;
    assert_eq!(remaining(&pair.other, &month()).await, 5);
}

#[tokio::test]
async fn usage_from_a_window_that_has_ended_does_not_land_in_the_next() {
    let (pair, logs) = (Pair::start(), Logs::capture());
    let hourly = Limit::new("hourly", quota(Algorithm::FixedWindow, 10, 3_600_000));
    pair.cut().await;
    for limit in [&hourly, &month()] {
        charge(&pair.limiter, limit, 10).await.unwrap();
    }
    pair.clock.advance(ms(31 * DAY));
    for limit in [&hourly, &month()] {
        charge(&pair.limiter, limit, 3).await.unwrap();
    }
    pair.reconnect().await;
    assert_eq!([remaining(&pair.other, &hourly).await, remaining(&pair.other, &month()).await], [7, 7]);
    assert_eq!(spent(&pair.other, &month(), START, START + DAY).await, 10);
    assert_eq!(logs.count("settlement_lost"), 0, "{}", logs.text());
}

#[tokio::test]
async fn redis_refuses_late_usage_by_its_own_clock() {
    for limit in [month(), Limit::new("hourly", quota(Algorithm::FixedWindow, 10, 3_600_000))] {
        let pair = Pair::start();
        let ahead = clock();
        pair.cut().await;
        charge(&pair.limiter, &limit, 10).await.unwrap();
        // A counter's time never goes back, so after this write Redis is in the next window.
        ahead.advance(ms(31 * DAY));
        let other = pair.redis.limiter_at(&ahead);
        charge(&other, &limit, 1).await.unwrap();
        pair.reconnect().await;
        assert_eq!(remaining(&other, &limit).await, 9);
    }
}

#[tokio::test]
async fn a_denial_holds_until_its_retry_time_and_other_usage_is_let_go() {
    let (pair, limit) = (Pair::start(), Limit::new("api", Quota::per_minute(10)));
    charge(&pair.limiter, &limit, 8).await.unwrap();
    charge(&pair.limiter, &limit, 5).await.unwrap_err();
    pair.clock.advance(ms(59_000));
    pair.cut().await;
    let denied = charge(&pair.limiter, &limit, 5).await.unwrap_err();
    assert_eq!(denied.retry_after(), Some(ms(1000)));
    assert_eq!(denied.violated().next().unwrap().remaining(), 2);
    charge(&pair.limiter, &limit, 2).await.expect("a smaller cost fits");
    charge(&pair.limiter, &limit.with_quota(Quota::per_minute(50)), 5).await.expect("so does a larger plan");
    pair.clock.advance(ms(1000));
    charge(&pair.limiter, &limit, 3).await.unwrap();
    pair.reconnect().await;
    assert_eq!(remaining(&pair.other, &limit).await, 10);
}

#[tokio::test]
async fn usage_that_redis_reported_under_a_block_outlasts_it() {
    let pair = Pair::start();
    charge(&pair.limiter, &month(), 8).await.unwrap();
    pair.limiter.block(&month(), &key(), HOUR).await.unwrap();
    pair.cut().await;
    pair.clock.advance(HOUR);
    assert_eq!(burst(&pair.limiter, &month(), &key(), 10).await, 2);
}

#[tokio::test]
async fn many_blocks_all_hold_through_an_outage() {
    // So many entries make the table of blocks sweep out those that have ended.
    let (pair, keys) = (Pair::start(), Vec::from_iter((0..5000).map(Key::id)));
    for key in &keys {
        pair.limiter.block(&login(), key, HOUR).await.unwrap();
    }
    pair.cut().await;
    for key in &keys {
        assert!(pair.limiter.check(&login(), key).await.is_err(), "{key} is no longer blocked");
    }
}

#[tokio::test]
async fn a_flush_waits_for_the_usage_from_an_outage() {
    let pair = Pair::start();
    pair.cut().await;
    charge(&pair.limiter, &month(), 7).await.unwrap();
    pair.relay.set(Fault::None);
    pair.limiter.flush().await;
    assert_eq!(pair.limiter.health().owed(), 0);
    assert_eq!(remaining(&pair.other, &month()).await, 3);
}

#[tokio::test]
async fn a_flush_gives_up_while_redis_stays_unavailable() {
    let mut redis = Redis::start();
    let limiter = super::hasty(redis.url());
    redis.process.kill();
    knows_of_outage(&limiter).await;
    charge(&limiter, &month(), 7).await.unwrap();
    tokio::time::timeout(weir_tests::PATIENCE, limiter.flush()).await.expect("the flush ends");
    assert_eq!(limiter.health().owed(), 1);
}

#[tokio::test]
async fn a_refund_whose_reply_is_lost_does_not_count_as_usage() {
    let pair = Pair::start();
    let reservation = pair.limiter.reserve(&month(), &key(), 7).await.unwrap();
    pair.relay.set(Fault::Cut);
    reservation.settle_and_wait(2).await.unwrap_err();
    pair.cut().await;
    charge(&pair.limiter, &month(), 3).await.expect("3 were left even before the refund");
}

#[tokio::test]
async fn each_of_many_extensions_is_refunded_where_it_was_paid() {
    let (pair, limit) = (Pair::start(), Limit::new("api", Quota::per_minute(1000)));
    charge(&pair.other, &limit, 100).await.unwrap();
    let reservation = pair.limiter.reserve(&limit, &key(), 1).await.unwrap();
    // From the 32nd on, extensions that were paid in one place are kept as one.
    for _ in 0..40 {
        reservation.extend(1).await.unwrap();
    }
    pair.cut().await;
    reservation.extend(10).await.unwrap();
    pair.reconnect().await;

    reservation.refund();
    pair.limiter.flush().await;
    assert_eq!(remaining(&pair.other, &limit).await, 900);
}

#[tokio::test]
async fn instances_divide_what_was_left() {
    let pair = Pair::start();
    let limiter = patient().instances(3).clock(pair.clock.clone()).redis(pair.relay.url()).unwrap();
    let limit = Limit::new("plan", Quota::per_month(100));
    charge(&limiter, &limit, 70).await.unwrap();
    pair.relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    assert_eq!(burst(&limiter, &limit, &key(), 50).await, 10);
}

#[tokio::test]
async fn a_flood_of_new_keys_is_bounded_reported_and_frees_no_spent_or_blocked_key() {
    let pair = Pair::start();
    let limiter = patient().max_memory(0).clock(pair.clock.clone()).redis(pair.relay.url()).unwrap();
    assert_eq!(
        [burst(&limiter, &login(), &key(), 3).await, burst(&limiter, &month(), &key(), 11).await],
        [2, 10]
    );
    pair.relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    pair.clock.advance(HOUR / 2);
    let limits = [login(), month()];
    for n in 0..60_000 {
        limiter.check_all(limits.iter().map(|limit| Charge::new(limit, &Key::id(n)))).await.unwrap();
    }
    let health = limiter.health();
    assert!(health.owed() < 20_000 && health.to_string().contains("the backlog is full"), "{health}");
    assert_eq!(
        [burst(&limiter, &login(), &key(), 1).await, burst(&limiter, &month(), &key(), 1).await],
        [0, 0]
    );
}

#[tokio::test]
async fn all_of_it_works_under_the_minimal_acl_on_every_topology_with_no_warning() {
    let (single, cluster) =
        (Redis::with(&minimal_acl("standalone")), Cluster::with(false, |_| minimal_acl("Cluster")));
    let primary = Redis::with(&minimal_acl("standalone"));
    let sentinel = Sentinels::watch(weir_tests::free_port(), primary.port, "");
    let topologies = [
        (RedisConfig::url(single.url()), vec![&single]),
        (cluster.config(), cluster.nodes.iter().collect()),
        (RedisConfig::sentinel("main", [sentinel.url()]), vec![&primary]),
    ];
    for (config, servers) in topologies {
        let (logs, limiter) = (Logs::capture(), patient().redis(as_weir(config)).unwrap());
        limiter.ping().await.unwrap();
        limiter.until_ready(&Limit::new("partner", Quota::per_second(5)), &key()).await.unwrap();
        charge(&limiter, &month(), 2).await.unwrap();
        assert_eq!(burst(&limiter, &login(), &key(), 3).await, 2);
        for server in &servers {
            super::loss::is_marked(server).await;
        }
        assert_eq!(limiter.overrides().await.unwrap(), []);
        assert_eq!(logs.count("WARN"), 0, "{}", logs.text());

        servers.iter().for_each(|server| server.run("CONFIG SET maxmemory 1"));
        for _ in 0..7 {
            assert_eq!(charge(&limiter, &month(), 1).await.unwrap().decided_by(), DecidedBy::Local);
        }
        servers.iter().for_each(|server| server.run("CONFIG SET maxmemory 0"));
        has_caught_up(&limiter).await;
        assert_eq!(remaining(&limiter, &month()).await, 1);

        servers.iter().for_each(|server| server.run("FLUSHALL"));
        until("the block is back", async || {
            limiter.peek(&login(), &key()).await.unwrap().blocked_for().is_some()
        })
        .await;
        assert!(servers.iter().all(|server| server.get::<Vec<redis::Value>>("ACL LOG").is_empty()));
    }
}

#[tokio::test]
async fn a_reset_in_an_outage_clears_a_long_window_here() {
    let pair = Pair::start();
    pair.limiter.reserve(&month(), &key(), 6).await.unwrap();
    pair.cut().await;
    assert_eq!(admitted_in_turn(&pair.limiter).await, 4);
    pair.limiter.reset(&month(), &key()).await.unwrap_err();
    assert_eq!(admitted_in_turn(&pair.limiter).await, 10);
}

#[tokio::test]
async fn a_refund_in_an_outage_stops_at_zero() {
    let pair = Pair::start();
    pair.limiter.reserve(&month(), &key(), 2).await.unwrap();
    pair.cut().await;
    pair.limiter.refund([Charge::new(&month(), &key()).cost(100)]).await.unwrap_err();
    assert_eq!(admitted_in_turn(&pair.limiter).await, 10);
    pair.reconnect().await;
    assert_eq!(pair.other.peek(&month(), &key()).await.unwrap().used(), 10);
}

#[tokio::test]
async fn a_sum_that_never_reaches_redis_is_logged_with_its_key_and_units() {
    let (pair, logs) = (Pair::start(), Logs::capture());
    pair.cut().await;
    pair.limiter.reserve(&month(), &key(), 7).await.unwrap();
    drop(pair.limiter);
    until("it is logged", async || {
        logs.text().lines().any(|line| line.contains("key=id:alice") && line.contains("units=7"))
    })
    .await;
}

/// How many of 30 requests for the month pass, one after another.
async fn admitted_in_turn(limiter: &Limiter) -> usize {
    let mut admitted = 0;
    for _ in 0..30 {
        admitted += usize::from(limiter.check(&month(), &key()).await.is_ok());
    }
    admitted
}

async fn count_admitted(limiter: &Limiter, limit: &Limit, keys: &[Key]) -> usize {
    let mut admitted = 0;
    for page in keys.chunks(500) {
        admitted += join_all(page.iter().map(|key| limiter.check(limit, key))).await.iter().flatten().count();
    }
    admitted
}

#[tokio::test]
async fn the_default_memory_remembers_100_000_spent_months_through_an_outage() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let limiter = patient().clock(clock()).redis(relay.url()).unwrap();
    let limit = Limit::new("plan", Quota::per_month(1));
    let keys = Vec::from_iter((0..100_000).map(Key::id));
    assert_eq!(count_admitted(&limiter, &limit, &keys).await, 100_000);

    relay.set(Fault::Down);
    knows_of_outage(&limiter).await;
    assert_eq!(count_admitted(&limiter, &limit, &keys).await, 0);
}
