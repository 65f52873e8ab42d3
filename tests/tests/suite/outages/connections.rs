use std::process::Command;

use futures_util::future::join_all;
use tower_weir::{
    Charge, DecidedBy, Key, Limit, Limiter, Quota, RedisConfig, StoreErrorKind, deadpool_redis,
};
use weir_tests::{
    ALGORITHMS, Certificates, Cluster, Fault, Logs, Redis, Relay, Sentinels, free_port, ms, patient, quota,
    until,
};

use super::{Traffic, hasty, is_exact};
use crate::limiter::{DAY, clock, key, remaining};

fn with_certificates(config: RedisConfig, certificates: &Certificates) -> RedisConfig {
    config.ca_pem(&*certificates.ca).client_pem(&*certificates.certificate, &*certificates.key)
}

fn tls_url(port: u16) -> String {
    format!("rediss://127.0.0.1:{port}")
}

/// The ACL as the manual prints it, as a line of `redis.conf`.
pub fn minimal_acl(topology: &str) -> String {
    let manual = include_str!("../../../../docs/reference/redis.md");
    let rules = manual.lines().filter_map(|line| line.strip_prefix("ACL SETUSER weir "));
    let rules: Vec<&str> = rules.filter(|rule| topology == "Cluster" || !rule.contains("+asking")).collect();
    format!("user weir {}", rules.join(" "))
}

pub fn as_weir(config: RedisConfig) -> RedisConfig {
    config.username("weir").password("PASSWORD")
}

#[tokio::test]
async fn the_minimal_acl_is_enough_for_everything() {
    let (redis, clock) = (Redis::with(&minimal_acl("standalone")), clock());
    let config = as_weir(RedisConfig::url(redis.url()));
    let limiter = patient().clock(clock.clone()).redis(config.clone()).unwrap();
    for algorithm in ALGORITHMS {
        let limit = Limit::new("acl", quota(algorithm, 5, DAY)).block_for(ms(10)).unwrap();
        for cost in [0, 9] {
            let reservation = limiter.reserve(&limit, &key(), 2).await.unwrap();
            assert!(reservation.allowed().store_error().is_none());
            reservation.settle(cost);
            clock.advance(ms(1));
        }
        assert!(limiter.check_all([Charge::new(&limit, &key())]).await.is_err());
        tokio::time::sleep(ms(20)).await;
        limiter.reset(&limit, &key()).await.unwrap();
    }
    is_exact(&hasty(config.clone())).await;
    assert_eq!(redis.get::<Vec<redis::Value>>("ACL LOG"), []);

    redis.run("ACL SETUSER weir -llen");
    let log = Limit::new("log", quota(ALGORITHMS[1], 5, DAY));
    assert!(limiter.peek(&log, &key()).await.unwrap_err().to_string().contains("check the user's ACL"));
    redis.run("ACL SETUSER weir -set");
    let refused = patient().redis(config).unwrap().check(&super::limit(), &key()).await.unwrap();
    assert_eq!(refused.store_error().unwrap().kind(), StoreErrorKind::Auth);
}

#[tokio::test]
async fn another_database_and_the_applications_pool_each_need_one_more_command() {
    let redis = Redis::with(&(minimal_acl("standalone") + " +select +unwatch"));
    let url = format!("redis://weir:PASSWORD@127.0.0.1:{}/3", redis.port);
    let pool = deadpool_redis::Pool::builder(deadpool_redis::Manager::new(url).unwrap()).build().unwrap();
    let limiter = hasty(pool);
    for _ in 0..2 {
        is_exact(&limiter).await;
    }
    assert!(redis.info("db3").is_some());
    assert!(!format!("{:?}", redis.get::<redis::Value>("ACL LOG")).contains("unwatch"));
}

#[tokio::test]
async fn a_unix_socket() {
    let redis = Redis::with(&minimal_acl("standalone"));
    is_exact(&hasty(as_weir(RedisConfig::url(redis.unix_url())))).await;
    assert!(redis.get::<String>("CLIENT LIST").contains("user=default"));
}

#[tokio::test]
async fn tls_with_a_private_ca_and_a_client_certificate() {
    let (certificates, port) = (Certificates::generate(), free_port());
    let _redis = Redis::on_port(port, &(certificates.redis_config(port) + &minimal_acl("standalone")));
    let config = as_weir(RedisConfig::url(tls_url(port)));
    is_exact(&hasty(with_certificates(config.clone(), &certificates))).await;

    let stranger = with_certificates(config.clone(), &certificates).ca_pem(Certificates::generate().ca);
    for refused in [stranger, config.clone().ca_pem(&*certificates.ca), config] {
        let error = patient().redis(refused).unwrap().peek(&super::limit(), &key()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Connection, "{error}");
    }
}

/// The roots are read from the environment, so this runs itself again with one that has the test's.
#[tokio::test]
async fn tls_with_the_system_roots() {
    if let Ok(url) = std::env::var("WEIR_TLS_URL") {
        return is_exact(&hasty(url)).await;
    }
    let (certificates, port) = (Certificates::generate(), free_port());
    let redis = Redis::on_port(port, &(certificates.redis_config(port) + "tls-auth-clients no"));
    let mut again = Command::new(std::env::current_exe().unwrap());
    again
        .arg("tls_with_the_system_roots")
        .env("WEIR_TLS_URL", tls_url(port))
        .env("SSL_CERT_FILE", certificates.path("ca.pem"));
    assert!(again.output().unwrap().status.success());
    assert!(!redis.keys().is_empty());
}

#[tokio::test]
async fn a_cluster_with_tls_and_an_acl() {
    let certificates = Certificates::generate();
    let cluster = Cluster::with(false, |port| certificates.redis_config(port) + &minimal_acl("Cluster"));
    let config = as_weir(RedisConfig::cluster([tls_url(free_port()), tls_url(cluster.nodes[1].port)]));
    is_exact(&hasty(with_certificates(config, &certificates))).await;
    assert!(cluster.nodes.iter().all(|node| node.get::<Vec<redis::Value>>("ACL LOG").is_empty()));
}

#[tokio::test]
async fn sentinel_with_tls_and_acls() {
    let (certificates, [port, sentinel_port]) = (Certificates::generate(), [free_port(), free_port()]);
    let primary = Redis::on_port(port, &(certificates.redis_config(port) + &minimal_acl("standalone")));
    let lines = certificates.redis_config(sentinel_port)
        + "user watcher on >other +sentinel|master +sentinel|get-master-addr-by-name";
    let _sentinel = Sentinels::watch(sentinel_port, port, &lines);
    let config =
        as_weir(RedisConfig::sentinel("main", [format!("rediss://watcher:other@127.0.0.1:{sentinel_port}")]));
    is_exact(&hasty(with_certificates(config, &certificates))).await;
    assert!(!primary.keys().is_empty());
}

#[tokio::test]
async fn the_applications_pool_is_borrowed_per_batch_and_survives_a_restart() {
    let mut redis = Redis::start();
    let pool = deadpool_redis::Pool::builder(deadpool_redis::Manager::new(redis.url()).unwrap())
        .max_size(1)
        .build()
        .unwrap();
    let traffic = Traffic::running(&hasty(pool.clone())).await;
    drop(pool.get().await.expect("the application gets its turn"));
    redis.process.kill();
    traffic.fails_with(&[StoreErrorKind::Connection]).await;
    redis.restart();
    traffic.recovers().await;
    until("the connection is back in the pool", async || pool.status().available == 1).await;

    let (limiter, limit) = (patient().redis(pool.clone()).unwrap(), Limit::new("own", Quota::per_day(9)));
    limiter.reserve(&limit, &key(), 8).await.unwrap().settle(2);
    assert_eq!(remaining(&limiter, &limit).await, 7);
    assert!(Limiter::redis(RedisConfig::pool(pool).password("ignored")).is_err());
}

#[tokio::test]
async fn a_demotion_evicts_all_the_idle_connections_of_the_applications_pool() {
    let redis = Redis::start();
    let manager = deadpool_redis::Manager::new(redis.url()).unwrap();
    let pool = deadpool_redis::Pool::builder(manager).max_size(16).build().unwrap();
    drop(join_all((0..16).map(|_| pool.get())).await);
    redis.run(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    // Asking for overrides would keep putting a new connection in the pool.
    let limiter = patient().without_live_overrides().redis(pool.clone()).unwrap();
    let allowed = limiter.check(&super::limit(), &key()).await.unwrap();
    assert_eq!(allowed.store_error().unwrap().kind(), StoreErrorKind::ReadOnly);
    until("the pool is empty", async || pool.status().size == 0).await;
}

#[tokio::test]
async fn one_lost_connection_is_no_outage_however_many_calls_it_carried() {
    let (redis, logs) = (Redis::start(), Logs::capture());
    let relay = Relay::start(redis.port, Fault::None);
    let (limiter, limit) = (patient().redis(relay.url()).unwrap(), super::limit());
    is_exact(&limiter).await;
    relay.set(Fault::Silence);
    let (keys, before) = (Vec::from_iter((0..1000).map(Key::id)), redis.script_calls());
    tokio::join!(join_all(keys.iter().map(|key| limiter.check(&limit, key))), async {
        until("several calls are in flight", async || redis.script_calls() > before + 4).await;
        relay.set(Fault::None);
        redis.run("CLIENT KILL TYPE normal");
    });
    assert_eq!(limiter.check(&limit, &key()).await.unwrap().decided_by(), DecidedBy::Redis);
    assert_eq!(logs.count("unavailable"), 0);
}

#[tokio::test]
async fn a_server_that_quotes_the_password_is_not_quoted() {
    let redis = Redis::with("rename-command AUTH \"\"\nrename-command HELLO \"\"");
    for query in ["", "/?protocol=resp3"] {
        let limiter = patient().redis(RedisConfig::url(redis.url() + query).password("hunter2")).unwrap();
        let error = limiter.peek(&super::limit(), &key()).await.unwrap_err();
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    }
}
