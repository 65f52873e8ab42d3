use futures_util::future::join_all;
use tower_weir::{DecidedBy, Key, Limit, Quota, RedisConfig, StoreErrorKind::*};
use weir_tests::{ALGORITHMS, Fault, Redis, Relay, free_port, ms, quota};

use super::{Traffic, hasty};
use crate::limiter::{DAY, charge, remaining};

#[tokio::test]
async fn killed_and_restarted() {
    let mut redis = Redis::start();
    let traffic = Traffic::running(&hasty(redis.url())).await;
    redis.process.kill();
    traffic.fails_with(&[Connection]).await;
    redis.restart();
    traffic.recovers().await;
}

#[tokio::test]
async fn the_first_check_after_a_restart_succeeds_and_is_charged_once() {
    let mut redis = Redis::start();
    let (limiter, limit) = (redis.limiter(), Limit::new("day", Quota::per_day(10)));
    for _ in 0..3 {
        assert_eq!(charge(&limiter, &limit, 1).await.unwrap().remaining(), Some(9));
        assert_eq!(remaining(&limiter, &limit).await, 9);
        redis.restart();
    }
}

#[tokio::test]
async fn frozen_and_resumed() {
    let redis = Redis::start();
    let traffic = Traffic::running(&hasty(redis.url())).await;
    redis.process.signal("STOP");
    for _ in 0..20 {
        traffic.fails_with(&[Timeout]).await;
    }
    redis.process.signal("CONT");
    traffic.recovers().await;
}

/// With time paused, the runtime's clock jumps from timer to timer, so this asserts no speed.
#[tokio::test]
async fn a_request_waits_for_one_deadline_and_no_longer() {
    for connected in [true, false] {
        let redis = Redis::start();
        // Selecting a database makes the handshake wait for an answer too.
        let limiter = hasty(redis.url() + "/1");
        if connected {
            super::is_exact(&limiter).await;
        }
        redis.process.signal("STOP");
        tokio::time::pause();
        let request = async |start_after| {
            tokio::time::sleep(ms(start_after)).await;
            let start = tokio::time::Instant::now();
            let allowed = charge(&limiter, &super::limit(), 1).await.unwrap();
            assert_eq!(allowed.store_error().unwrap().kind(), Timeout);
            start.elapsed()
        };
        let waits = join_all([0, 1, 130, 399].map(request)).await;
        assert!(waits[0] >= ms(400) && waits.iter().all(|wait| *wait <= ms(402)), "{waits:?}");
        tokio::time::resume();
    }
}

#[tokio::test]
async fn down_at_start_up() {
    let port = free_port();
    let traffic = Traffic::start(&hasty(format!("redis://127.0.0.1:{port}")));
    traffic.fails_with(&[Connection]).await;
    let _redis = Redis::on_port(port, "");
    traffic.recovers().await;
}

#[tokio::test]
async fn connections_cut_mid_reply() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let traffic = Traffic::running(&hasty(relay.url())).await;
    for _ in 0..3 {
        relay.set(Fault::Cut);
        traffic.fails_with(&[Connection]).await;
        relay.set(Fault::None);
        traffic.is_served().await;
    }
    traffic.recovers().await;
}

#[tokio::test]
async fn a_peer_that_accepts_and_never_answers() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::Silence);
    // Selecting a database makes the handshake wait for an answer too.
    for url in [relay.url(), relay.url() + "/1"] {
        relay.set(Fault::Silence);
        let traffic = Traffic::start(&hasty(url));
        traffic.fails_with(&[Timeout]).await;
        relay.set(Fault::None);
        traffic.recovers().await;
    }
}

#[tokio::test]
async fn a_handshake_slower_than_the_deadline() {
    let redis = Redis::with("requirepass secret");
    let relay = Relay::start(redis.port, Fault::SlowHandshake(ms(1500)));
    let traffic = Traffic::start(&hasty(RedisConfig::url(relay.url()).password("secret")));
    traffic.fails_with(&[Timeout]).await;
    traffic.recovers().await;
}

#[tokio::test]
async fn a_request_that_expired_in_the_queue_is_never_sent() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::SlowHandshake(ms(3000)));
    let (limiter, limit) = (hasty(relay.url() + "/1"), Limit::new("minute", Quota::per_minute(10)));
    assert!(charge(&limiter, &limit, 1).await.unwrap().store_error().is_some());
    super::is_exact(&limiter).await;
    assert_eq!(remaining(&limiter, &limit).await, 10);
}

#[tokio::test]
async fn memory_full() {
    let redis = Redis::start();
    let traffic = Traffic::running(&hasty(redis.url())).await;
    redis.run("CONFIG SET maxmemory 1");
    traffic.fails_with(&[OutOfMemory]).await;
    redis.run("CONFIG SET maxmemory 0");
    traffic.recovers().await;
}

#[tokio::test]
async fn no_algorithm_writes_past_maxmemory() {
    let (redis, clock) = (Redis::start(), crate::limiter::clock());
    for algorithm in ALGORITHMS {
        let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("full", quota(algorithm, 9, 1000)));
        charge(&limiter, &limit, 1).await.unwrap();
        clock.advance(ms(5000));
        redis.run("CONFIG SET maxmemory 1");
        assert_eq!(charge(&limiter, &limit, 1).await.unwrap().store_error().unwrap().kind(), OutOfMemory);
        redis.run("CONFIG SET maxmemory 0");
    }
}

#[tokio::test]
async fn demoted_to_a_replica() {
    let (redis, other) = (Redis::start(), Redis::start());
    let traffic = Traffic::running(&hasty(redis.url())).await;
    redis.run(&format!("REPLICAOF 127.0.0.1 {}", other.port));
    traffic.fails_with(&[ReadOnly]).await;
    redis.run("REPLICAOF NO ONE");
    traffic.recovers().await;
}

#[tokio::test]
async fn a_wrong_password() {
    let redis = Redis::with("user weir on >right ~* +@all");
    let limiter = hasty(RedisConfig::url(redis.url()).username("weir").password("hunter2"));
    let traffic = Traffic::start(&limiter);
    traffic.fails_with(&[Auth]).await;
    let error = limiter.peek(&super::limit(), &Key::global()).await.unwrap_err();
    assert!(error.to_string().contains("password") && !format!("{error:?}").contains("hunter2"));
    redis.run("ACL SETUSER weir >hunter2");
    traffic.recovers().await;
}

#[tokio::test]
async fn a_foreign_key_fails_alone_and_is_left_as_it_is() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    let traffic = Traffic::running(&limiter).await;
    let keys: Vec<Key> = (0..9).map(Key::id).collect();
    for algorithm in ALGORITHMS {
        let limit = Limit::new(algorithm.to_string(), quota(algorithm, 5, 366 * DAY));
        limiter.check(&limit, &keys[0]).await.unwrap();
        let stored: Vec<String> = redis.get(&format!("KEYS *:{algorithm}:*"));
        let name = |n: usize| stored[0].replace("id:0", &format!("id:{n}"));
        let length = redis.try_get(&format!("STRLEN {}", name(0))).unwrap_or(18);
        redis.run(&format!("HSET {} field value", name(1)));
        redis.run(&format!("SET {} garbage", name(3)));
        redis.run(&format!("SET {} {}", name(5), "x".repeat(length)));
        redis.run(&format!("RPUSH {} {} garbage", name(7), "x".repeat(length)));

        for round in 1..=4 {
            for (n, allowed) in
                join_all(keys[1..].iter().map(|key| limiter.check(&limit, key))).await.iter().enumerate()
            {
                let allowed = allowed.as_ref().unwrap();
                let expected =
                    if n % 2 == 0 { (Some(5 - round), Some(BadKey)) } else { (Some(5 - round), None) };
                assert_eq!((allowed.remaining(), allowed.store_error().map(|error| error.kind())), expected);
            }
        }
        assert_eq!(redis.get::<String>(&format!("HGET {} field", name(1))), "value");
        assert!(limiter.peek(&limit, &keys[3]).await.unwrap_err().to_string().contains(&name(3)));
        limiter.reset(&limit, &keys[1]).await.unwrap();
        assert_eq!(limiter.check(&limit, &keys[1]).await.unwrap().decided_by(), DecidedBy::Redis);
    }
    assert!(traffic.state.unanswered.lock().is_empty());
    traffic.recovers().await;
}

#[tokio::test]
async fn damaged_state_never_fails_its_batch() {
    let (redis, clock, mut rng) = (Redis::start(), crate::limiter::clock(), fastrand::Rng::with_seed(3));
    let (mut connection, good) = (redis.connection().unwrap(), Key::global());
    for algorithm in ALGORITHMS {
        let (limiter, limit) =
            (redis.limiter_at(&clock), Limit::new("damaged", quota(algorithm, 10_000, DAY)));
        for round in 1..=150 {
            redis.run("FLUSHALL");
            // Noise can read as a block, which would outlast the flush.
            limiter.reset(&limit, &crate::limiter::key()).await.unwrap();
            let reservation = limiter.reserve(&limit, &crate::limiter::key(), 2).await.unwrap();
            let name = redis.keys().remove(0);
            let mut noise =
                |length| Vec::from_iter((0..length).map(|_| rng.choice([0, 1, 0x80, 0xFF]).unwrap() as u8));
            match redis.try_get::<usize>(&format!("STRLEN {name}")) {
                Ok(length) => redis::cmd("SETRANGE")
                    .arg(&name)
                    .arg(1 + round % (length - 1))
                    .arg(noise(round % 23 + 1))
                    .exec(&mut connection),
                Err(_) => redis::cmd("RPUSH")
                    .arg(&name)
                    .arg(noise(11))
                    .arg(noise(10 + round % 2))
                    .exec(&mut connection),
            }
            .unwrap();
            reservation.settle(round as u64 % 4);
            let (_, neighbour) = tokio::join!(charge(&limiter, &limit, 3), limiter.check(&limit, &good));
            assert_eq!(neighbour.unwrap().remaining(), Some(9999), "{algorithm}, round {round}");
            clock.advance(ms(100));
        }
    }
}
