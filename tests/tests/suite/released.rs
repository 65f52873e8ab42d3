//! What programs that follow the released manual rely on, beyond what its doctests show.

use tower_weir::{config::Config, *};

fn is_send_and_sync<T: Send + Sync>() {}

fn is_send(_: impl Send) {}

/// The compiler makes these checks.
#[test]
fn released_types_and_futures_can_cross_threads() {
    is_send_and_sync::<(Algorithm, Allowed, BoxError, Charge, ClientIp, Clock, Config, ConfigError)>();
    is_send_and_sync::<(DecidedBy, Denied, FailurePolicy, HeaderStyle, Key, KeyBy, Limit, Limiter)>();
    is_send_and_sync::<(LimiterBuilder, ManualClock, MissingKey, Mode, PeerAddr, Quota, RateLimitLayer)>();
    is_send_and_sync::<(RedisConfig, Reservation, Route, Rule, Rules, RulesBuilder, StoreError)>();
    is_send_and_sync::<(StoreErrorKind, Usage, RateLimit<axum::Router>, ResponseBody<String>)>();

    let (limiter, limit, key) = (Limiter::in_memory(), Limit::new("a", Quota::per_day(1)), Key::global());
    is_send(limiter.check(&limit, &key));
    is_send(limiter.check_all([Charge::new(&limit, &key)]));
    is_send(limiter.reserve(&limit, &key, 1));
    is_send(limiter.reserve_all([Charge::new(&limit, &key)]));
    is_send(limiter.peek(&limit, &key));
    is_send(limiter.reset(&limit, &key));
    let mut service = tower::Layer::layer(
        &RateLimitLayer::new(limiter, Rule::from(limit).key(key.clone())),
        axum::Router::new(),
    );
    is_send(tower::Service::call(&mut service, http::Request::new(String::new())));
}

#[test]
fn every_released_form_of_store_still_loads() {
    let certificates = weir_tests::Certificates::generate();
    let stores = [
        "url = 'redis://user:p%40ss@cache.example:6379/2'",
        "url = 'redis://cache.example/?protocol=resp3'",
        "url = 'unix:///run/redis.sock?db=1&user=weir&pass=secret'",
        "url = 'valkey://cache.example'\nusername = 'weir'\npassword = 'secret'",
        "url = 'rediss://cache.example'\nca_file = 'ca.pem'\ncert_file = 'cert.pem'\nkey_file = 'key.pem'",
        "cluster = ['redis://a.example:6379', 'redis://b.example:6379']",
        "sentinel = { master = 'main', urls = ['redis://a.example:26379/1'] }",
    ];
    for store in stores {
        let file = certificates.path("weir.toml");
        std::fs::write(&file, format!("[store]\n{store}")).unwrap();
        let config = Config::load(&file).unwrap();
        assert!(internal::uses_redis(&config) && config.limiter().is_ok(), "{store}");
    }
}

#[test]
fn every_released_word_still_parses() {
    let words = [
        ("on_failure", &["open", "closed", "local"][..]),
        ("missing_key", &["ip", "skip", "reject"]),
        ("mode", &["enforce", "shadow", "off"]),
        ("scope", &["shared", "instance"]),
        ("key", &["ip", "global", "route", "bearer", "header:a", "query:a", "cookie:a"]),
        ("block_for", &["5ms", "5s", "5min", "5m", "5h", "5d", "5w", "5 minutes"]),
    ];
    for (key, values) in words {
        for value in values {
            Config::parse(&format!("[[limit]]\nname = 'a'\nrate = '1/s'\n{key} = '{value}'")).unwrap();
        }
    }
    for style in ["draft-6", "draft-8", "draft-12", "x-ratelimit", "none"] {
        Config::parse(&format!("[response]\nheaders = '{style}'")).unwrap();
    }
}
