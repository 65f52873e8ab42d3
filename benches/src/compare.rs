//! Weir beside the baseline and its peers.

use axum::Router;
use tower_weir::{Algorithm, HeaderStyle, Limiter, Quota, Rule, Rules};
use weir_tests::{Fault, Redis, Relay, ms};

use crate::{
    contenders::{baseline, weir, weir_at},
    load::{Figures, Keys, MANY_KEYS, Work, in_turn, table},
    plot,
};

const PEER: &str = "tower-rate-limit-redis";
const GOVERNOR: &str = "tower_governor";
/// More than anything here can send.
const PLENTY: u32 = 1_000_000_000;

type Contenders = Vec<(&'static str, Router)>;

#[cfg_attr(not(feature = "peers"), allow(unused_variables, unused_mut))]
async fn on_redis(url: &str, per_minute: u32, work: Work) -> Contenders {
    let quota = Quota::per_minute(per_minute);
    let mut all = vec![
        ("Weir, default", weir_at(url, quota)),
        ("Weir, token-bucket", weir_at(url, quota.with_algorithm(Algorithm::TokenBucket).unwrap())),
        ("baseline", baseline(url, per_minute)),
    ];
    #[cfg(feature = "peers")]
    all.extend([
        (PEER, crate::peers::tower_rate_limit_redis(url, per_minute).await),
        ("barnacle-rs", crate::peers::barnacle(url, per_minute, work.callers)),
    ]);
    all
}

#[cfg_attr(not(feature = "peers"), allow(unused_mut))]
fn in_memory() -> Contenders {
    let memory = |algorithm, style| {
        let rule = Rule::new("api", Quota::per_minute(10_000).with_algorithm(algorithm).unwrap());
        weir(Limiter::in_memory(), Rules::builder().headers([style]).rule(rule).build().unwrap())
    };
    let mut all = vec![
        ("Weir, default", memory(Algorithm::SlidingWindow, HeaderStyle::Draft6)),
        ("Weir, token-bucket", memory(Algorithm::TokenBucket, HeaderStyle::Draft6)),
        ("Weir, token-bucket, no headers", memory(Algorithm::TokenBucket, HeaderStyle::None)),
    ];
    #[cfg(feature = "peers")]
    all.extend(
        [(GOVERNOR, true), ("tower_governor, no headers", false)]
            .map(|(name, headers)| (name, crate::peers::governor(10_000, headers))),
    );
    all
}

/// Prints a table with each one's throughput as a multiple of that of the `references`.
async fn contest(
    title: &str,
    all: Contenders,
    work: Work,
    redis: &[Redis],
    references: &[&str],
) -> Vec<(&'static str, Figures)> {
    let (names, apps): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    let results: Vec<_> = names.into_iter().zip(in_turn(&apps, work, redis).await).collect();
    let references: Vec<_> = results.iter().filter(|(name, _)| references.contains(name)).collect();
    let columns: String = references.iter().map(|(name, _)| format!(" | × {name}")).collect();
    table(title, &format!("contender | {}{columns}", Figures::HEADER));
    for (name, figures) in &results {
        let ratios: String = references
            .iter()
            .map(|(_, other)| format!(" | {:.2}", figures.per_second / other.per_second))
            .collect();
        println!("| {name} | {figures}{ratios} |");
    }
    results
}

pub async fn near() {
    let redis = [Redis::start()];
    let works = [
        ("100,000 keys at 100/min", 100, MANY_KEYS),
        ("One key, admitted", PLENTY, Work { keys: Keys::Busy, ..MANY_KEYS }),
        ("One key, denied at 100/min", 100, Work { keys: Keys::Random(1), ..MANY_KEYS }),
        ("One caller", 100, Work { callers: 1, ..MANY_KEYS }),
    ];
    let mut chart = Vec::new();
    for (title, per_minute, work) in works {
        let all = on_redis(&redis[0].url(), per_minute, work).await;
        chart.push((title, contest(title, all, work, &redis, &["baseline", PEER]).await));
    }
    contest("In memory, 100,000 keys", in_memory(), MANY_KEYS, &[], &[GOVERNOR]).await;
    plot::throughput(&chart[..3]);
}

pub async fn far() {
    let redis = [Redis::start()];
    for delay in [2, 20] {
        let relay = Relay::start(redis[0].port, Fault::Delay(ms(delay), ms(0)));
        let mut all = on_redis(&relay.url(), 100, MANY_KEYS).await;
        all.retain(|(name, _)| name.starts_with("Weir") || *name == PEER);
        contest(&format!("100,000 keys, Redis {delay} ms away"), all, MANY_KEYS, &redis, &[PEER]).await;
    }
}
