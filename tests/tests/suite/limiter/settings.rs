//! Quotas and other settings, from an application's own configuration.

use std::time::Duration;

use serde_json::{from_value, json, to_value};
use tower_weir::{
    Algorithm, FailurePolicy, HeaderStyle, MissingKey, Mode, Quota, config::Config, internal::counters,
};
use weir_tests::{ALGORITHMS, ms, quota, web::explain};

use super::says;

#[test]
fn a_quota_is_read_with_its_algorithm_and_burst_and_written_the_same_way() {
    let (bursty, leaky) =
        (Quota::per_second(10).token_bucket(20).unwrap(), Quota::per_second(5).leaky_bucket(1000).unwrap());
    let fixed = Quota::per_minute(100).with_algorithm(Algorithm::FixedWindow).unwrap();
    let cases: [(Quota, &[&str]); 4] = [
        (
            bursty,
            &[
                "10/s burst 20",
                "10/s token-bucket burst 20",
                " 10 per Second, BURST=20 ",
                "10/s burst: 20 token_bucket",
            ],
        ),
        (leaky, &["5/s leaky-bucket burst 1000", "5/s, leaky bucket, burst 1_000"]),
        (fixed, &["100/min fixed-window", "100/1m\u{a0}Fixed_Window"]),
        (Quota::per_minute(100), &["100/min", "100/min sliding-window"]),
    ];
    for (quota, texts) in cases {
        assert_eq!([quota.to_string(), format!("{quota:#}")], [texts[0]; 2]);
        for text in texts {
            assert_eq!(text.parse(), Ok(quota), "{text}");
        }
    }
    for quota in
        ALGORITHMS.into_iter().flat_map(|algorithm| [0, 7].map(|limit| quota(algorithm, limit, 1500)))
    {
        assert_eq!(format!("{quota}").parse(), Ok(quota));
    }
}

#[test]
fn a_wrong_ending_names_the_fix() {
    let cases = [
        ("10/s fixd-window", "did you mean \"fixed-window\""),
        ("10/s burst", "10/s burst 20"),
        ("10/s burst 1.5", "whole number"),
        ("10/s fixed-window burst 5", "has no burst"),
        ("10/s leaky-bucket", "needs a burst"),
        ("10/s, burst 5, 100/min", "one rate"),
    ];
    for (text, fix) in cases {
        says(text.parse::<Quota>(), &[fix]);
    }
}

#[test]
fn the_file_takes_the_same_form_and_overrides_may_have_their_own() {
    let file = "[[limit]]\nname = 'a'\nrate = '10/s burst 20'\nmax_debt = 0\n\
                overrides = { '192.0.2.1' = '1/s', '192.0.2.2' = '1/s burst 2', '192.0.2.3' = '1/s fixed-window' }";
    let rules = Config::parse(file).unwrap().rules();
    let quota = |client: u8| {
        format!("{:#}", counters(&rules, "a", &[&format!("192.0.2.{client}")]).unwrap()[0].0.quota())
    };
    assert_eq!([0, 1, 2, 3].map(quota), ["10/s burst 20", "1/s burst 20", "1/s burst 2", "1/s fixed-window"]);
    assert!(explain(&rules, "GET /").contains("debt up to 0"));
    says(Config::parse(&file.replace("max_debt = 0", "burst = 30")), &[":3: rate", "remove one"]);
}

#[test]
fn a_period_is_rounded_up_to_whole_milliseconds() {
    for (period, whole) in
        [(Duration::from_secs_f64(1.0 / 0.17), 5883), (Duration::from_nanos(1), 1), (ms(7), 7)]
    {
        assert_eq!(Quota::new(1, period).unwrap().period(), ms(whole));
    }
}

#[test]
fn serde_reads_and_writes_the_files_words() {
    type Settings = (Quota, Quota, Algorithm, FailurePolicy, Mode, MissingKey, HeaderStyle);
    let tidy =
        json!(["10/s burst 20", "unlimited", "token-bucket", "closed", "shadow", "skip", "x-ratelimit"]);
    let typed = json!([
        "10 per second, burst 20",
        "Unlimited",
        "Token_Bucket",
        "CLOSED",
        " shadow",
        "skip",
        "X_RateLimit"
    ]);
    assert_eq!(to_value(from_value::<Settings>(typed).unwrap()).unwrap(), tidy);
    assert!(from_value::<Quota>(json!(100)).unwrap_err().to_string().contains("\"100/min\""));
    assert!(from_value::<Mode>(json!("shadw")).unwrap_err().to_string().contains("did you mean \"shadow\""));
}
