//! Passwords and URLs, as secret files and other tools write them.

use tower_weir::{DecidedBy, Key, Limit, Limiter, Quota, RedisConfig, StoreErrorKind, deadpool_redis};
use weir_tests::{Certificates, Logs, Redis, free_port, ms, patient, until};

use super::{decides_exactly, hasty, is_exact, limit};
use crate::limiter::{key, says};

async fn enforces(config: impl Into<RedisConfig>) -> bool {
    decides_exactly(&patient().redis(config).unwrap(), &Key::id(fastrand::u64(..))).await
}

#[tokio::test]
async fn an_empty_credential_is_no_credential() {
    let redis = Redis::start();
    for blank in ["", " ", "\n"] {
        assert!(enforces(RedisConfig::url(redis.url()).password(blank)).await);
        assert!(enforces(RedisConfig::url(redis.url()).username(blank).password(blank)).await);
    }
    for login in [":@", "default:@"] {
        assert!(enforces(format!("redis://{login}127.0.0.1:{}", redis.port)).await);
    }
}

#[tokio::test]
async fn whitespace_around_a_password_does_no_harm_whoever_added_it() {
    let redis = Redis::with("user weir on >secret ~* +@all\nuser spaced on \"> secret \" ~* +@all");
    let login = |user: &str, password: &str| RedisConfig::url(redis.url()).username(user).password(password);
    for password in ["secret\n", "secret\r\n", "\u{feff}secret ", "secret"] {
        assert!(enforces(login("weir\n", password)).await, "{password:?}");
    }
    assert!(enforces(login("spaced", " secret ")).await);
    assert!(!enforces(login("weir", "wrong\n")).await);
}

#[tokio::test]
async fn the_usual_options_of_a_url_are_honoured_and_others_warned_of() {
    let (redis, logs) = (Redis::with("user weir on >hunter2 ~* +@all"), Logs::capture());
    assert!(enforces(redis.url() + "?db=3&username=weir&password=hunter2").await);
    assert!(redis.info("db3").is_some() && logs.count("WARN") == 0);
    assert!(!enforces(redis.url() + "?username=weir&password=wrong").await);

    assert!(enforces(redis.url() + "?ssl_cert_reqs=none&user=weir&pass=hunter2").await);
    assert_eq!(
        [logs.count("\"ssl_cert_reqs\" is ignored"), logs.count("hunter2")],
        [1, 0],
        "{}",
        logs.text()
    );
}

#[tokio::test]
async fn ssl_in_a_url_never_logs_in_over_plain_text() {
    let (certificates, port) = (Certificates::generate(), free_port());
    let _tls = Redis::on_port(port, &(certificates.redis_config(port) + "tls-auth-clients no"));
    let config = RedisConfig::url(format!("redis://127.0.0.1:{port}?ssl=True"));
    assert!(enforces(config.ca_pem(&*certificates.ca)).await);

    let plain = Redis::with("user weir on >secret ~* +@all");
    let limiter = hasty(format!("redis://weir:secret@127.0.0.1:{}?ssl=true", plain.port));
    assert!(limiter.peek(&limit(), &key()).await.is_err());
    assert_eq!(plain.calls("auth"), 0);
}

#[test]
fn a_url_that_would_name_another_server_is_refused_without_its_password() {
    for url in
        ["redis://default:57#Wq9@cache", "redis://default:57?Wq9@cache", "redis://default:57/Wq9@cache"]
    {
        let message = says(Limiter::redis(url), &["%23"]);
        assert!(!message.contains("57") && !message.contains("Wq9"), "{message}");
    }
}

#[test]
fn the_forms_of_other_clients_get_ours() {
    says(Limiter::redis("redis+sentinel://a:26379/main"), &["sentinel = { master"]);
    let azure = "cache.example:6380,password=hunter2,ssl=True,abortConnect=False";
    assert!(!says(Limiter::redis(azure), &["rediss://:KEY@HOST:6380"]).contains("hunter2"));
}

#[tokio::test]
async fn a_server_at_maxclients_says_so_and_is_used_when_it_has_room() {
    let redis = Redis::with("user weir on >secret ~* +@all");
    let mut only = redis.connection().unwrap();
    let mut set_most =
        |most: u32| redis::cmd("CONFIG").arg(("SET", "maxclients", most)).exec(&mut only).unwrap();
    set_most(1);
    let limiter = hasty(RedisConfig::url(redis.url()).username("weir").password("secret"));
    // Redis hangs up right after its refusal, so some attempts see only that.
    until("the error names the setting", async || {
        let error = limiter.peek(&limit(), &key()).await.unwrap_err();
        assert_ne!(error.kind(), StoreErrorKind::Auth, "{error}");
        error.to_string().contains("raise maxclients")
    })
    .await;
    set_most(100);
    is_exact(&limiter).await;
}

#[tokio::test]
async fn a_pool_that_the_application_has_exhausted_is_load() {
    let redis = Redis::start();
    let manager = deadpool_redis::Manager::new(redis.url()).unwrap();
    let pool = deadpool_redis::Pool::builder(manager).max_size(1).build().unwrap();
    let limiter = Limiter::builder().timeout(ms(100)).redis(pool.clone()).unwrap();
    let (held, limit) = (pool.get().await.unwrap(), Limit::new("api", Quota::per_hour(2)));
    let mut decisions = Vec::new();
    for _ in 0..5 {
        decisions.push(limiter.check(&limit, &key()).await.ok().map(|allowed| allowed.decided_by()));
    }
    assert_eq!(decisions, [Some(DecidedBy::Local), Some(DecidedBy::Local), None, None, None]);
    drop(held);
    is_exact(&limiter).await;
}

#[test]
fn a_password_that_looks_like_options_is_refused_and_not_shown() {
    let refused =
        tower_weir::Limiter::redis("redis://user:?c=d&s3cretpw=1@host:6379").unwrap_err().to_string();
    assert!(refused.contains("%3F") && !refused.contains("s3cretpw"), "{refused}");
    let config =
        tower_weir::config::Config::parse("store.url = 'redis://user:?s3cretpw=1&password=x@host'").unwrap();
    assert!(!format!("{:?}", config.diagnostics()).contains("s3cretpw"));
}
