//! Leases, with Redis 20 to 25 ms away.

use futures_util::future::join_all;
use tower_weir::{Limit, Quota, Rule};
use weir_tests::{Fault, Redis, Relay, ms};

use crate::{
    contenders::{limiter, weir},
    load::{grouped, paced, quantile, table},
};

pub async fn run() {
    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::Delay(ms(20), ms(5)));
    let instance = |lease: bool, per_minute: u32| {
        let limit = Limit::new(format!("{lease}-{per_minute}"), Quota::per_minute(per_minute));
        weir(limiter(relay.url()), Rule::from(if lease { limit.leased().unwrap() } else { limit }))
    };

    table("One key at 5,000/s, within 400,000/min", "lease | p50 ms | p99 ms | Redis calls per 100 requests");
    for lease in [false, true] {
        let app = instance(lease, 400_000);
        paced(app.clone(), 5000, ms(2000)).await;
        let before = redis.script_calls();
        let results = paced(app, 5000, ms(10_000)).await;
        assert!(results.iter().all(|(_, admitted)| *admitted));
        let calls = (redis.script_calls() - before) as f64 * 100.0 / results.len() as f64;
        let mut latencies: Vec<f64> = results.iter().map(|(us, _)| us / 1e3).collect();
        println!(
            "| {lease} | {:.3} | {:.3} | {calls:.3} |",
            quantile(&mut latencies, 0.5),
            quantile(&mut latencies, 0.99)
        );
    }

    table(
        "Four instances at 100, 300, 600 and 1,000/s for 59 s, against 60,000/min",
        "lease | admitted | of the quota",
    );
    let fleet = async |lease| {
        let results =
            join_all([100, 300, 600, 1000].map(|rate| paced(instance(lease, 60_000), rate, ms(59_000))))
                .await;
        (lease, results.iter().flatten().filter(|(_, admitted)| *admitted).count() as f64)
    };
    for (lease, admitted) in join_all([false, true].map(fleet)).await {
        println!("| {lease} | {} | {:.2}% |", grouped(admitted), admitted / 600.0);
    }
}
