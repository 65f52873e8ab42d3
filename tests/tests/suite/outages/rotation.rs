//! A password that changes while the limiter runs.

use std::{fs, sync::Arc};

use parking_lot::Mutex;
use tower_weir::{Credentials, RedisConfig, config::Config, internal::needs_new_limiter};
use weir_tests::{Cluster, Redis};

use super::{hasty, is_exact, reports};

const USER: &str = "user weir on >first ~* +@all";

fn rotate(redis: &Redis) {
    redis.run("ACL SETUSER weir resetpass >second");
    redis.run("CLIENT KILL USER weir");
}

#[tokio::test]
async fn a_password_file_is_read_at_each_connect() {
    let (redis, folder) = (Redis::with(USER), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("password"), "first\n").unwrap();
    let text = format!("[store]\nurl = '{}'\nusername = 'weir'\npassword_file = 'password'", redis.url());
    fs::write(folder.path().join("weir.toml"), text).unwrap();
    let limiter = Config::load(folder.path().join("weir.toml")).unwrap().limiter().unwrap();
    is_exact(&limiter).await;

    rotate(&redis);
    reports(&limiter, "check the username and password").await;
    fs::remove_file(folder.path().join("password")).unwrap();
    reports(&limiter, "cannot read").await;
    fs::write(folder.path().join("password"), "second\r\n").unwrap();
    is_exact(&limiter).await;
}

#[tokio::test]
async fn a_callback_is_asked_at_each_connect_on_every_node() {
    let (cluster, token) = (Cluster::with(false, |_| USER.to_owned()), Arc::new(Mutex::new(Ok("first"))));
    let current = token.clone();
    let limiter = hasty(cluster.config().credentials_async_fn(move || {
        let token: Result<&str, &str> = *current.lock();
        async move { token.map(|token| Credentials::new("weir", token)) }
    }));
    is_exact(&limiter).await;

    *token.lock() = Err("the vault is sealed");
    cluster.nodes.iter().for_each(rotate);
    reports(&limiter, "the vault is sealed").await;
    *token.lock() = Ok("second");
    is_exact(&limiter).await;
}

#[tokio::test]
async fn a_reloaded_file_gives_its_password_only_to_the_server_that_it_names() {
    let (redis, other) = (Redis::with(USER), Redis::start());
    let file = |redis: &Redis, password: &str| {
        Config::parse(&format!("[store]\nurl = 'redis://weir:{password}@127.0.0.1:{}'", redis.port)).unwrap()
    };
    let (running, moved, rotated) = (file(&redis, "first"), file(&other, "second"), file(&redis, "second"));
    let limiter = running.limiter().unwrap();
    is_exact(&limiter).await;
    assert!(needs_new_limiter(&moved, &running) && !needs_new_limiter(&rotated, &running));

    moved.renew_credentials(&limiter);
    rotate(&redis);
    reports(&limiter, "check the username and password").await;
    rotated.renew_credentials(&limiter);
    is_exact(&limiter).await;
    assert!(other.keys().is_empty());
}

#[test]
fn credentials_are_never_shown() {
    let config = RedisConfig::url("redis://cache").password("hunter2");
    assert!(!format!("{config:?} {:?}", Credentials::new("weir", "hunter2")).contains("hunter2"));
}
