//! `weir usage`, `inspect --json`, and the changes that would spoil an invoice.

use std::{fs, time::SystemTime};

use serde_json::{Value, json};
use tempfile::TempDir;
use tower_weir::{Charge, Key, Limit, Quota};
use weir_tests::{Redis, ms};

use super::{Gateway, file, folder_with, limit, mirror, run_in, store};

const PLAN: &str = "10/month credits 5 overage 100";
const DAY: u64 = 86_400_000;

fn rules(redis: &Redis, key: &str) -> String {
    format!("{}key = '{key}'\n{}", limit(PLAN), store(redis))
}

fn date(time: SystemTime) -> String {
    humantime::format_rfc3339(time).to_string()[..10].to_owned()
}

/// Acme has used 12 this month and 4 in the last one. An odd key has used 1. Returns the last day of that month too.
async fn seller(redis: &Redis) -> (TempDir, String) {
    let limit = Limit::new("api", PLAN.parse().unwrap());
    let last_month = limit.quota().window_at(SystemTime::now()).unwrap().start - ms(1000);
    let charge = |id: &str, cost| Charge::new(&limit, &Key::id(id)).cost(cost);
    let charges = [charge("acme", 4).made_at(last_month), charge("acme", 12), charge("=1+1,\"\n", 1)];
    redis.limiter().record(charges).await.unwrap();
    (folder_with(&[("weir.toml", &rules(redis, "id:x-user"))]), date(last_month))
}

fn objects(folder: &TempDir, line: &str) -> Vec<Value> {
    let output = run_in(folder, line);
    output.says(0, &[]);
    let mut objects = Vec::from_iter(output.out.lines().map(|line| line.parse::<Value>().unwrap()));
    objects.sort_by_key(|object| object["units"].as_u64());
    objects
}

#[tokio::test]
async fn every_key_is_listed_for_a_period_or_between_dates() {
    let redis = Redis::start();
    let (folder, last_day) = seller(&redis).await;
    let [odd, acme] = &objects(&folder, "usage api --json")[..] else { panic!("there are not two keys") };
    assert_eq!(
        [&acme["key"], &acme["units"], &acme["credits"], &odd["units"]],
        [&json!("id:acme"), &json!(10), &json!(2), &json!(1)]
    );
    assert!(acme.get("days").is_none());

    let tomorrow = date(SystemTime::now() + ms(DAY));
    let previous = objects(&folder, "usage api acme --period Previous --by day --json");
    assert_eq!(previous[0]["days"], json!([{ "date": last_day, "units": 4, "credits": 0 }]));
    assert_eq!(
        objects(&folder, &format!("usage api acme --from {last_day} --to {tomorrow} --json"))[0]["units"],
        14
    );
    run_in(&folder, "usage api --by day").says(0, &["10            2  id:acme", &date(SystemTime::now())]);

    let inspected = run_in(&folder, "inspect api acme --json").json();
    assert_eq!([&inspected["used"], &inspected["credits"], &inspected["previous"]["units"]], [10, 3, 4]);
}

#[tokio::test]
async fn keys_stay_text_in_csv() {
    let redis = Redis::start();
    let (folder, _) = seller(&redis).await;
    let pair = Key::tuple([Key::id("a"), Key::id("b")]);
    redis.limiter().check(&Limit::new("api", Quota::per_month(5)), &pair).await.unwrap();
    for (flags, columns) in [("--csv", 6), ("--csv --by day", 4)] {
        let out = run_in(&folder, &format!("usage api {flags}")).out;
        let rows =
            Vec::from_iter(csv::Reader::from_reader(out.as_bytes()).into_records().map(Result::unwrap));
        assert_eq!(rows.len(), 3, "{out}");
        assert!(rows.iter().all(|row| row.len() == columns && row[0].starts_with(['i', '('])), "{out}");
    }
}

#[tokio::test]
async fn a_date_that_is_ambiguous_or_cannot_be_exact_names_the_fix() {
    let redis = Redis::start();
    let (folder, _) = seller(&redis).await;
    let today = date(SystemTime::now());
    for (from, code, fix) in [
        ("01/02/2026", 2, "year, month and day"),
        ("26-01-02", 2, "year, month and day"),
        ("2026-02-30", 2, "year, month and day"),
        ("2026-01-02T08:00", 2, "end it with Z"),
        (&today, 1, "the day after the last"),
        ("2020-01-01", 1, "may have expired"),
    ] {
        run_in(&folder, &format!("usage api --from {from} --to {today}")).says(code, &[fix]);
    }
    let rate = folder_with(&[("weir.toml", &(limit("5/min") + &store(&redis)))]);
    run_in(&rate, "usage api").says(1, &["no billing period"]);
}

#[tokio::test]
async fn an_override_of_another_kind_is_refused_and_unlimited_is_billed() {
    let redis = Redis::start();
    let gateway = Gateway::start(mirror().await.0, &rules(&redis, "id:x-user"));
    gateway.command("override api acme --rate 5000/h").says(1, &["5000/month"]);
    gateway.command("override api acme --rate unlimited").says(0, &[]);
    for _ in 0..120 {
        assert_eq!(gateway.site.send("GET /", &["x-user: acme"], "").await.status, 200);
    }
    gateway.command("inspect api acme").says(0, &["(unlimited)", "used: 120"]);
    assert_eq!(objects(&gateway.folder, "usage api --json")[0]["units"], 120);
}

#[tokio::test]
async fn a_reload_that_would_refill_a_billing_period_is_refused() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let gateway = Gateway::start(upstream, &rules(&redis, "id:x-user"));
    fs::write(gateway.path("weir.toml"), file(upstream, &rules(&redis, "header:x-user"))).unwrap();
    gateway.logs("rename the limit to start afresh", 1).await;
    gateway.site.send("GET /", &["x-user: acme"], "").await;
    assert_eq!(objects(&gateway.folder, "usage api --json")[0]["key"], "id:acme");
}

#[tokio::test]
async fn credits_without_a_store_are_refused() {
    let folder = folder_with(&[("weir.toml", &file(mirror().await.0, &limit(PLAN)))]);
    run_in(&folder, "serve").says(1, &["each restart would refill", "[store]"]);
}
