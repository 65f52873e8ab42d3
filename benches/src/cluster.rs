//! A Cluster of three primaries.

use tower_weir::{Quota, Rule};
use weir_tests::Cluster;

use crate::{
    contenders::{limiter, weir},
    load::{Figures, MANY_KEYS, in_turn, table},
};

pub async fn run() {
    let cluster = Cluster::start(false);
    let app = weir(limiter(cluster.config()), Rule::new("api", Quota::per_minute(100)));
    let figures = in_turn(&[app], MANY_KEYS, &cluster.nodes).await[0];
    let writes = |node: &weir_tests::Redis| node.calls("set") as f64;
    let total: f64 = cluster.nodes.iter().map(writes).sum();
    let shares: Vec<String> =
        cluster.nodes.iter().map(|node| format!("{:.1}%", 100.0 * writes(node) / total)).collect();
    table(
        "Three shards, 100,000 keys, default algorithm",
        &format!("{} | µs in scripts | share of each shard", Figures::HEADER),
    );
    println!("| {figures} | {:.1} | {} |", figures.script_us, shares.join(", "));
}
