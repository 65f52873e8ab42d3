//! How well the most refused keys are found, and what that costs.

use std::time::{Duration, Instant};

use axum::Router;
use futures_util::future::join_all;
use tower_weir::{Key, Limit, ManualClock, Quota, Rule};
use weir_tests::{Process, Redis, ms, patient, peak_memory, web::Site};

use crate::{
    contenders::weir,
    gateway::program,
    load::{Subject, grouped, quantile, table},
};

const KEYS: u64 = 1_000_000;
/// The heavy keys are refused 1,000 to 1,900 times.
const HEAVY: u64 = 10;

/// A gateway's console on this Redis, and the header with its token.
fn console(redis: &Redis, folder: &tempfile::TempDir) -> (Process, Site, String) {
    let file = folder.path().join("weir.toml");
    std::fs::write(
        &file,
        format!("[store]\nurl = '{}'\n[[limit]]\nname = 'api'\nrate = '0/day'", redis.url()),
    )
    .unwrap();
    let mut process = Process::spawn(program().arg("console").arg(file));
    let site = Site::new(process.address_after("#token="));
    let token = process.output().split_once("#token=").unwrap().1.lines().next().unwrap().to_owned();
    (process, site, format!("authorization: Bearer {token}"))
}

pub async fn run() {
    heaviest().await;
    full_day().await;
    cost().await;
}

async fn heaviest() {
    let (redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    let (_console, site, token) = console(&redis, &folder);
    let instances = [redis.limiter(), redis.limiter(), redis.limiter()];
    let limit = Limit::new("api", Quota::per_day(0));
    let flood = async |first: u64| {
        let caller = async |caller: u64| {
            for number in (first + caller..first + KEYS).step_by(250) {
                let limiter = &instances[number as usize % 3];
                limiter.check(&limit, &Key::id(number)).await.unwrap_err();
                let (heavy, turn) = (number % 500, number / 500 % 20);
                if heavy < HEAVY && turn < 10 + heavy {
                    limiter.check(&limit, &Key::id(format!("heavy-{heavy}"))).await.unwrap_err();
                }
            }
        };
        join_all((0..250).map(caller)).await;
    };

    flood(0).await;
    let end = Instant::now();
    let worst_error = async || {
        let listed = site.send("/api/refused", &[&token], ()).await.json();
        let error = |place: u64| {
            let (row, heavy) = (&listed[place as usize], HEAVY - 1 - place);
            let is_right_key = row["key"] == format!("id:heavy-{heavy}");
            if is_right_key {
                1.0 - row["refused"].as_f64().unwrap() / (1000 + 100 * heavy) as f64
            } else {
                1.0
            }
        };
        (0..HEAVY).map(error).map(f64::abs).fold(0.0, f64::max)
    };
    while worst_error().await > 0.05 && end.elapsed() < Duration::from_secs(30) {
        tokio::time::sleep(ms(100)).await;
    }
    let found_after = end.elapsed().as_secs_f64();
    tokio::time::sleep(Duration::from_secs(6)).await;
    table(
        "Ten heavy keys among a million, on three instances",
        "s until all are within 5% | worst error in the end",
    );
    println!("| {found_after:.1} | {:.2}% |", 100.0 * worst_error().await);

    table("The flood goes on", "new keys | process, peak MiB | Redis MiB");
    for round in 1..=3 {
        let process = peak_memory(std::process::id()).unwrap() as f64 / 1_048_576.0;
        println!(
            "| {} | {process:.1} | {:.2} |",
            grouped((round * KEYS) as f64),
            redis.number("used_memory") / 1_048_576.0
        );
        if round < 3 {
            flood(round * KEYS).await;
        }
    }
}

/// Fills every bucket of a day with the longest names, and loads the overview.
async fn full_day() {
    let (redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    let before = redis.number("used_memory");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    let clock = ManualClock::default();
    let limiter = patient().clock(clock.clone()).redis(redis.url()).unwrap();
    let limits =
        Vec::from_iter((0..250).map(|n| Limit::new(format!("{n:064}"), Quota::per_day(0)).per_instance()));
    let ages = (5..=96)
        .rev()
        .map(|n| n * 900)
        .chain((16..=60).rev().map(|n| n * 60))
        .chain((0..=90).rev().map(|n| n * 10));
    for age in ages {
        clock.set(now - Duration::from_secs(age));
        for (number, limit) in limits.iter().enumerate() {
            limiter.check(limit, &Key::id(format!("{age:028}{number:029}"))).await.unwrap_err();
        }
        limiter.flush().await;
    }
    let megabytes = (redis.number("used_memory") - before) / 1e6;

    let (_console, site, token) = console(&redis, &folder);
    table("Every bucket of a day is full", "span | overview, p50 ms | scans | Redis MB");
    for since in ["15m", "24h"] {
        let mut times = Vec::new();
        for _ in 0..21 {
            let start = Instant::now();
            assert_eq!(
                site.send(&format!("/screens/overview?since={since}"), &[&token], ()).await.status,
                200
            );
            times.push(start.elapsed().as_secs_f64() * 1000.0);
        }
        println!("| {since} | {:.0} | {} | {megabytes:.1} |", quantile(&mut times, 0.5), redis.calls("scan"));
    }
}

/// Two applications take turns of 50 ms, with 256 callers each.
async fn cost() {
    let redis = Redis::start();
    let limiters = [patient().without_activity().redis(redis.url()).unwrap(), redis.limiter()];
    let turn = async |app: &Router, keys: u32| {
        let start = Instant::now();
        let caller = async |_| {
            let mut app = app.clone();
            let mut decisions = 0;
            while start.elapsed() < ms(50) {
                app.admits(fastrand::u32(..keys)).await;
                decisions += 1;
            }
            decisions
        };
        join_all((0..256).map(caller)).await.into_iter().sum::<u64>() as f64 / start.elapsed().as_secs_f64()
    };
    table("Requests a second with activity, as a share of those without", "work | share");
    let plenty = Quota::per_minute(1_000_000_000);
    for (work, quota, keys) in [
        ("100,000 keys", plenty, 100_000),
        ("one key, admitted", plenty, 1),
        ("one key, denied", Quota::per_day(1), 1),
    ] {
        let apps = limiters.clone().map(|limiter| weir(limiter, Rule::new(work, quota)));
        let mut ratios = Vec::new();
        for round in 0..200 {
            let mut rates = [0.0; 2];
            for index in [round % 2, 1 - round % 2] {
                rates[index] = turn(&apps[index], keys).await;
            }
            ratios.push(rates[1] / rates[0]);
        }
        println!("| {work} | {:.1}% |", 100.0 * quantile(&mut ratios, 0.5));
    }
}
