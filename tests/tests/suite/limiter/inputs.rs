use std::time::Duration;

use fastrand::Rng;
use tower_weir::{Algorithm, ClientIp, Limit, Limiter, Quota, RedisConfig, Rules};
use weir_tests::ms;

use super::DAY;

#[track_caller]
pub fn says<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, words: &[&str]) -> String {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
    message
}

#[test]
fn rates_are_read_as_people_write_them() {
    let cases = [
        ("10/s", 10, 1000),
        ("5/15min", 5, 900_000),
        (" 100 PER Minute ", 100, 60_000),
        ("1_000 / 2 hours", 1000, 7_200_000),
        ("1 000/day", 1000, DAY),
        ("1\u{a0}000\u{a0}/\u{a0}day", 1000, DAY),
        ("10r/s", 10, 1000),
        ("7 requests per week", 7, 7 * DAY),
        ("0/250ms", 0, 250),
        ("1000000000000/366d", 1_000_000_000_000, 366 * DAY),
    ];
    for (text, limit, period) in cases {
        assert_eq!(text.parse(), Quota::new(limit, ms(period)), "{text}");
    }
    assert_eq!("Unlimited".parse(), Ok(Quota::unlimited()));
}

#[test]
fn a_bad_rate_is_quoted_beside_a_valid_form() {
    let cases = [
        ("", "\"100/min\""),
        ("100", "\"100/min\""),
        ("-1/s", "\"100/min\""),
        ("10k/s", "\"100/min\""),
        ("1 0/s", "whole number"),
        ("1,000/min", "\"1000/min\""),
        ("1.000/min", "\"1000/min\""),
        ("1.5/s", "\"3/2s\""),
        ("0,5/min", "\"1/2min\""),
        ("5/1.5s", "\"15min\""),
        ("5/fortnight", "ms, s, min, h, d"),
        ("9000/3 months", "\"90d\""),
        ("9000/10y", "between START and END"),
        ("1000/M", "\"min\""),
        ("1M/day", "all the digits"),
        ("5/0s", "1 ms to 366 days"),
        ("5/367d", "1 ms to 366 days"),
        ("5/99999999999999999d", "1 ms to 366 days"),
        ("1000000000001/s", "0 to 1000000000000"),
        ("99999999999999999999999/s", "10^12"),
    ];
    for (text, fix) in cases {
        says(text.parse::<Quota>(), &[&format!("{text:?}"), fix]);
    }
}

#[test]
fn any_text_gives_an_error_or_a_rate_that_reads_back() {
    let pieces =
        ["0", "1", "999", "_", " ", ",", ".", "/", "/", "per", "s", "MIN", "d", "İ", "٣", "-", "unlimited"];
    let (mut rng, mut valid) = (Rng::with_seed(1), 0);
    for _ in 0..200_000 {
        let text: String = (0..rng.usize(..7)).map(|_| rng.choice(pieces).unwrap()).collect();
        match text.parse::<Quota>() {
            Ok(quota) => {
                assert_eq!(quota.to_string().parse(), Ok(quota), "{text:?}");
                assert!(!text.contains([',', '.', '-']), "{text:?}");
                valid += 1;
            }
            Err(error) => assert!(error.to_string().contains(&format!("{text:?}"))),
        }
    }
    assert!(valid > 1000);
}

#[test]
fn quotas_beyond_the_ranges_state_them() {
    let rate = Quota::per_day(10_001);
    says(rate.with_algorithm(Algorithm::SlidingLog), &["10000", "sliding-window"]);
    says(rate.with_algorithm(Algorithm::LeakyBucket), &["burst"]);
    says(rate.token_bucket(0), &["use 1 to"]);
    says(Quota::per_day(1).leaky_bucket(36_526), &["1 to 36525", "100 years"]);
    says(Quota::new(1, Duration::ZERO), &["1 ms to 366 days"]);
    says(Limit::new("a", rate).block_for(Duration::MAX), &["366 days"]);
    says("token-buckets".parse::<Algorithm>(), &["did you mean \"token-bucket\""]);
}

#[test]
fn a_bad_url_is_quoted_without_its_password() {
    let cases = [
        ("localhost:6379", "localhost:6379"),
        ("", "\"\""),
        ("http://cache:6379", "http://cache:6379"),
        ("redis://user:hunter2@cache:port", "@cache:"),
        ("redis://:hunter2@cache/seven", "@cache/seven"),
        ("redis://:hun/ter2@cache", "@cache"),
        ("redis://:hun#ter2@cache", "@cache"),
        ("redis://user:hunter2", "redis://user:"),
        ("user:hunter2@cache", "@cache"),
        ("unix:///run/r.sock?pass=hunter2&db=x", "/run/r.sock"),
        ("unix:///run/r.sock?db=x&pass=hun@ter2", "unix://"),
        ("cache:6380,password=hunter2,ssl=True", "cache:6380"),
    ];
    for (url, shown) in cases {
        let message = says(Limiter::redis(url), &[shown, "redis://user:password@host:6379/0"]);
        assert!(!message.contains("hun") && !message.contains("ter2"), "{message}");
    }
    assert!(
        !format!("{:?}", RedisConfig::url("redis://:hunter2@cache").password("hunter2")).contains("hunter2")
    );
}

#[test]
fn bad_settings_fail_at_once() {
    let url = "redis://127.0.0.1:1";
    says(Limiter::builder().prefix("{a}").redis(url), &["{a}", "braces"]);
    says(Limiter::builder().timeout(Duration::MAX).redis(url), &["1 ms to 1 hour"]);
    says(Limiter::builder().instances(0).redis(url), &["1 or more"]);
    says(Limiter::redis(RedisConfig::url(url).username("weir")), &["no password"]);
    says(Limiter::redis(RedisConfig::url(url).ca_pem("x")), &["rediss://"]);
    says(Limiter::redis(RedisConfig::url("rediss://127.0.0.1:1").ca_pem("ca.pem")), &["PEM"]);
    says(Limiter::redis(RedisConfig::cluster([""; 0])), &["at least one"]);
    says(ClientIp::behind(["10.0.0.0/33"]), &["\"10.0.0.0/33\"", "\"10.0.0.0/8\""]);
    says(ClientIp::default().ipv6_prefix(129), &["1 to 128"]);
    says(Rules::builder().exempt_ips(["office"]).build(), &["\"office\"", "\"10.0.0.0/8\""]);
}
