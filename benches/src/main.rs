//! Load benchmarks. Each starts its own servers on loopback, and prints Markdown.

mod activity;
mod cluster;
mod commands;
mod compare;
mod contenders;
mod envoy;
mod exactly_once;
mod fair;
mod faults;
#[cfg(feature = "peers")]
mod field;
mod forward_auth;
mod gateway;
mod history;
mod last_known;
mod leases;
mod load;
mod metering;
mod outage;
#[cfg(feature = "peers")]
mod peers;
mod plot;
mod race;
mod release_race;
mod scale;
mod slots;
mod svg;
mod throttle;
mod turns;

use clap::Parser;

#[derive(Parser)]
#[command(name = "benches/run")]
enum Benchmark {
    /// Weir beside the last release and the fastest peers, in short turns; also draws docs/images/throughput.svg
    Race,
    /// Weir beside a baseline and the slower peers
    Compare,
    /// Weir beside trypema and INCREX, on Redis 8
    #[cfg(feature = "peers")]
    Field,
    /// An instance that gets 20 requests a second
    Quiet,
    /// Many keys, with Redis 2 ms and 20 ms away
    Distance,
    /// Every algorithm, three limits, more keys, longer logs, more rules, and the limiter alone
    Scale,
    /// Redis memory per key
    Size,
    /// Latency while Redis is frozen, and how soon limiting resumes
    Outage,
    /// The process's memory in a 60 s outage with a million keys
    OutageMemory,
    /// What it costs to remember each key's last known state while Redis is up
    Remembering,
    /// Three instances and 100,000 monthly keys, through an outage of a minute
    CatchUp,
    /// Catching up on 100,000 keys, beside the last release
    CatchUpRace,
    /// Three gateways bill 5,000 keys through flaps, a reshard and a failover
    ExactlyOnce,
    /// What receipts cost Redis, beside the last release
    Receipts,
    /// Three gateways for a minute, with random pauses and kills of Redis
    Faults,
    /// How decisions spread over three shards
    Cluster,
    /// Leases, with Redis 20 ms away
    Leases,
    /// What a billing period's history costs Redis
    History,
    /// Tenants that share one limit; also draws docs/images/fair.svg
    Fair,
    /// What taking, freeing and renewing slots costs Redis
    Slots,
    /// Slots between instances at several distances, waiters, and a stall
    Turns,
    /// Four workers under the limit of a real nginx
    Throttle,
    /// The gateway beside nginx
    Gateway,
    /// The gateway's lookups and settlements: 1,000 streams, the first byte, a large response, and the rate
    Metering,
    /// nginx asking the gateway, and the gateway answering beside proxying
    ForwardAuth,
    /// Envoy's rate limit service beside the proxy
    Envoy,
    /// `weir replay` on long logs
    Replay,
    /// `weir top` on a million keys
    Top,
    /// Finding the most refused keys, the overview, and what activity costs
    Activity,
    /// `weir usage` on 100,000 keys
    Usage,
    /// Draws docs/images/algorithms.svg
    Plot,
}

#[tokio::main]
async fn main() {
    match Benchmark::parse() {
        Benchmark::Race => race::run(),
        Benchmark::Compare => compare::near().await,
        #[cfg(feature = "peers")]
        Benchmark::Field => field::run().await,
        Benchmark::Quiet => compare::quiet().await,
        Benchmark::Distance => compare::far().await,
        Benchmark::Scale => scale::speed().await,
        Benchmark::Size => scale::size().await,
        Benchmark::Outage => outage::timing().await,
        Benchmark::OutageMemory => outage::memory().await,
        Benchmark::Remembering => last_known::cost().await,
        Benchmark::CatchUp => last_known::catch_up().await,
        Benchmark::CatchUpRace => release_race::catch_up(),
        Benchmark::ExactlyOnce => exactly_once::run().await,
        Benchmark::Receipts => release_race::receipts(),
        Benchmark::Faults => faults::run().await,
        Benchmark::Cluster => cluster::run().await,
        Benchmark::Leases => leases::run().await,
        Benchmark::History => history::run().await,
        Benchmark::Fair => fair::run().await,
        Benchmark::Slots => slots::run().await,
        Benchmark::Turns => turns::run().await,
        Benchmark::Throttle => throttle::run(),
        Benchmark::Gateway => gateway::run(),
        Benchmark::Metering => metering::run().await,
        Benchmark::ForwardAuth => forward_auth::run(),
        Benchmark::Envoy => envoy::run().await,
        Benchmark::Replay => commands::replay(),
        Benchmark::Top => commands::top().await,
        Benchmark::Activity => activity::run().await,
        Benchmark::Usage => commands::usage().await,
        Benchmark::Plot => plot::algorithms().await,
    }
}
