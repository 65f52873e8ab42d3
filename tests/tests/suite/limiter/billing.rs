//! `WEIR_CALENDAR=FILE` runs another file of windows. A relative path starts at the repository's root.

use std::{path::Path, time::SystemTime};

use serde_json::Value;
use tower_weir::{Algorithm, Charge, Key, Limit, ManualClock, Quota, config::Config, internal::counters};
use weir_tests::{Redis, ms};

use super::{DAY, START, charge, clock, key, remaining, says};

pub fn between(limit: u64, start: u64, end: u64) -> Quota {
    Quota::between(limit, SystemTime::UNIX_EPOCH + ms(start), SystemTime::UNIX_EPOCH + ms(end)).unwrap()
}

#[tokio::test]
async fn calendar_windows_start_and_end_where_the_file_says() {
    let file = std::env::var("WEIR_CALENDAR").unwrap_or_else(|_| "tests/calendar.jsonl".to_owned());
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)).unwrap();
    assert!(!text.trim().is_empty());
    let (redis, clock) = (Redis::start(), clock());
    for (line, case) in text.lines().enumerate() {
        let case: Value = serde_json::from_str(case).unwrap();
        let starts =
            if case["starts"].is_null() { String::new() } else { format!(", starts = {}", case["starts"]) };
        let file = format!(
            "[[limit]]\nname = '{line}'\nrate = {}\ncalendar = {{ zone = {}{starts} }}",
            case["rate"], case["zone"]
        );
        let (limit, _) = counters(&Config::parse(&file).unwrap().rules(), &line.to_string(), &["192.0.2.1"])
            .unwrap()
            .remove(0);
        assert_eq!(limit.quota().to_string().parse(), Ok(limit.quota()));

        let [at, start, end] = ["at_ms", "start_ms", "end_ms"].map(|field| case[field].as_u64().unwrap());
        for limiter in redis.both_stores(&clock) {
            let mut waits = Vec::new();
            for time in [start - 1, start, at, end - 1, end] {
                clock.set(ms(time));
                waits.push(charge(&limiter, &limit, 1).await.err().and_then(|denied| denied.retry_after()));
            }
            assert_eq!(waits, [None, None, Some(ms(end - at)), Some(ms(1)), None], "{case}");
        }
    }
}

#[tokio::test]
async fn an_instance_whose_clock_is_across_the_boundary_refills_nothing() {
    let (redis, boundary) = (Redis::start(), 1_790_812_800_000);
    let limit = Limit::new("tokens", Quota::per_month(3));
    let [ahead, behind] =
        [boundary + 5000, boundary - 5000].map(|time| redis.limiter_at(&ManualClock::new(ms(time))));
    charge(&ahead, &limit, 2).await.unwrap();
    // It sends the edges around September, and must still count in October.
    assert_eq!(charge(&behind, &limit, 1).await.unwrap().remaining(), Some(0));
    assert_eq!(charge(&ahead, &limit, 1).await.unwrap_err().retry_after(), Some(ms(31 * DAY - 5000)));
}

#[tokio::test]
async fn the_window_is_chosen_by_the_clock_of_redis() {
    let redis = Redis::start();
    let (limiter, now) = (redis.limiter(), redis.get::<(u64, u64)>("TIME").0 * 1000);
    let limit = Limit::new("tokens", between(1, now - 25 * DAY, now - 15 * DAY));
    charge(&limiter, &limit, 1).await.unwrap();
    let wait = charge(&limiter, &limit, 1).await.unwrap_err().retry_after().unwrap();
    assert!(ms(4 * DAY) < wait && wait <= ms(5 * DAY), "{wait:?}");
    assert!(redis.get::<u64>("PTTL rl:v1:{id:alice}:tokens:bill") > 14 * DAY);
}

#[tokio::test]
async fn a_moved_end_keeps_the_count_and_a_late_record_locks_nobody_out() {
    let (redis, clock) = (Redis::start(), clock());
    let until = |days| Limit::new("tokens", between(10, START, START + days * DAY));
    for limiter in redis.both_stores(&clock) {
        clock.set(ms(START + DAY));
        charge(&limiter, &until(30), 10).await.unwrap();
        clock.set(ms(START + 31 * DAY));
        assert_eq!(charge(&limiter, &until(35), 1).await.unwrap_err().retry_after(), Some(ms(4 * DAY)));

        clock.set(ms(START + 36 * DAY));
        charge(&limiter, &until(35), 4).await.unwrap();
        let renewed = Limit::new("tokens", between(10, START + 35 * DAY, START + 66 * DAY));
        assert_eq!(remaining(&limiter, &renewed).await, 6);
    }
}

#[tokio::test]
async fn windows_that_start_before_the_epoch_take_refunds() {
    let (redis, clock) = (Redis::start(), ManualClock::default());
    for quota in ["5/week in America/Lima".parse().unwrap(), between(5, 7, 1000)] {
        for limiter in redis.both_stores(&clock) {
            let limit = Limit::new(quota.to_string(), quota);
            limiter.reserve(&limit, &key(), 3).await.unwrap().settle(1);
            assert_eq!(remaining(&limiter, &limit).await, 4);
        }
    }
}

#[tokio::test]
async fn no_new_kind_of_quota_shares_a_key_with_a_released_one() {
    let redis = Redis::start();
    let limiter = redis.limiter_at(&clock());
    let day = between(1, START, START + DAY).to_string();
    for rate in [
        "1/day fixed-window",
        "1/day in UTC",
        "1/week starts friday",
        "1/month",
        "1/year",
        &day,
        "1 concurrent",
    ] {
        limiter.record([Charge::new(&Limit::new("a", rate.parse().unwrap()), &key())]).await.unwrap();
        let _ = charge(&limiter, &Limit::new("a", rate.parse().unwrap()), 1).await;
    }
    let mut tags = Vec::from_iter(redis.keys().iter().map(|key| key.replace("rl:v1:{id:alice}:a:", "")));
    tags.sort();
    assert_eq!(tags, ["bill", "cc", "fw86400000"]);
}

#[test]
fn billing_quotas_are_read_as_people_write_them() {
    let berlin = Quota::per_month(10_000).in_zone("Europe/Berlin").unwrap().starting_on(15).unwrap();
    assert_eq!(" 10 000 per Month  in europe/berlin starts 15".parse(), Ok(berlin));
    assert_eq!(berlin.to_string(), "10000/month in Europe/Berlin starts 15");
    for quota in [
        between(5, START + 1, START + DAY),
        Quota::per_year(2),
        Quota::concurrent(3),
        Quota::per_quarter(3).starting_on(31).unwrap().starting_at("6:05").unwrap(),
        berlin.with_credits(500).unwrap().with_credits_spent(120).unwrap().with_overage(u64::MAX).unwrap(),
        between(0, START, START + DAY).with_overage(0).unwrap().with_limit(5_000_000_000).unwrap(),
    ] {
        assert_eq!((quota.to_string().parse(), format!("{quota}").parse()), (Ok(quota), Ok(quota)));
    }
    assert_eq!(berlin.with_algorithm(Algorithm::FixedWindow), Ok(berlin));
    says(berlin.token_bucket(5), &["takes no algorithm"]);
    assert_eq!(
        "1_000/Month, Overage 2000, credits 500 at 06:00 in Asia/Tokyo".parse::<Quota>().unwrap().to_string(),
        "1000/month in Asia/Tokyo at 06:00 credits 500 overage 2000"
    );
    for (rate, fix) in [
        ("100/min credits 5", "1000/month"),
        ("100/day overage 5", "1000/day in UTC"),
        ("3 concurrent overage 5", "billing period"),
        ("unlimited overage 5", "0/month overage unlimited"),
        ("5/month 500 credits", "credits 500"),
        ("5/month credit 500", "credits 500"),
        ("5/month credits 1,000", "whole number"),
        ("5/month credits unlimited", "only overage"),
        ("5/month overage 1 overage 2", "twice"),
        ("5/month credits 100000000000001", "10^14"),
        ("5/monthly", "\"5/month\""),
        ("5/month at 24:00", "23:59"),
        ("5/min at 06:00", "cannot follow the calendar"),
    ] {
        says(rate.parse::<Quota>(), &[fix]);
    }
    says(Limit::new("a", berlin.with_overage(1).unwrap()).leased(), &["credits or overage"]);
    says(
        Quota::per_day(1).with_algorithm(Algorithm::SlidingLog).unwrap().with_limit(10_001),
        &["sliding-window"],
    );
    says("1,000/month".parse::<Quota>(), &["\"1000/month\""]);
    says(Quota::between(1, SystemTime::now(), SystemTime::UNIX_EPOCH), &["order"]);
}

#[test]
fn an_override_follows_its_limits_calendar() {
    let file = "[[limit]]\nname = 'a'\nrate = '5/month'\nkey = 'bearer'\ncalendar = { zone = 'Asia/Tokyo', starts = 9 }\n\
                overrides = { b = '9/month', c = '9/day', d = '9/min', e = '9/month in Europe/Rome' }";
    let rules = Config::parse(file).unwrap().rules();
    let quota = |key| {
        let counters = counters(&rules, "a", &[key]).unwrap();
        assert_eq!(counters[0].1, Key::secret(key));
        counters[0].0.quota().to_string()
    };
    let expected = [
        "9/month in Asia/Tokyo starts 9",
        "9/day in Asia/Tokyo",
        "9 between 1970-01-01T00:00:00Z and 1970-01-01T00:01:00Z credits 0 overage 0",
        "9/month in Europe/Rome",
    ];
    assert_eq!(["b", "c", "d", "e"].map(quota), expected);
    says(Config::parse(&file.replace("9/min", "2 concurrent")), &["invoice", "a limit of their own"]);
}

#[test]
fn quarters_and_hours_start_where_the_file_says() {
    let window = |rate: &str, calendar: &str, at: &str| {
        let file = format!("[[limit]]\nname = 'a'\nrate = '{rate}'\ncalendar = {{ {calendar} }}");
        let quota =
            counters(&Config::parse(&file).unwrap().rules(), "a", &["192.0.2.1"]).unwrap()[0].0.quota();
        let time = |text: &str| humantime::parse_rfc3339(text).unwrap();
        let window = quota.window_at(time(at)).unwrap();
        [window.start, window.end].map(|time| humantime::format_rfc3339_seconds(time).to_string())
    };
    let berlin = "zone = 'Europe/Berlin', at = '06:00'";
    assert_eq!(
        window("9/quarter", berlin, "2026-04-01T03:59:59Z"),
        ["2026-01-01T05:00:00Z", "2026-04-01T04:00:00Z"]
    );
    assert_eq!(
        window("9/quarter", "starts = 31", "2026-12-01T00:00:00Z"),
        ["2026-10-31T00:00:00Z", "2027-01-31T00:00:00Z"]
    );
    assert_eq!(
        window("9/day credits 1", berlin, "2026-03-29T01:00:00Z"),
        ["2026-03-28T05:00:00Z", "2026-03-29T04:00:00Z"]
    );
    // On this day there is no 02:30 there.
    let skipped = "zone = 'Europe/Berlin', at = '02:30'";
    assert_eq!(
        window("9/day", skipped, "2026-03-29T12:00:00Z"),
        ["2026-03-29T01:30:00Z", "2026-03-30T00:30:00Z"]
    );
    let twice =
        "[[limit]]\nname = 'a'\nrate = '9/month in Asia/Tokyo'\ncalendar = { zone = 'Europe/Berlin' }";
    says(Config::parse(twice), &["<rules>:3", "keep one"]);
    assert_eq!(Quota::per_minute(1).window_at(SystemTime::now()), None);
}

#[tokio::test]
async fn a_blocked_key_has_nothing_remaining_of_its_billing_period() {
    let (redis, limit) = (Redis::start(), Limit::new("plan", Quota::per_month(10)));
    for limiter in redis.both_stores(&clock()) {
        limiter.block(&limit, &key(), ms(1000)).await.unwrap();
        assert_eq!(limiter.peek(&limit, &key()).await.unwrap().remaining(), 0);
    }
}
