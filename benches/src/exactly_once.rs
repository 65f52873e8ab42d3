//! Three gateways bill 5,000 monthly keys while the way to Redis breaks. Each key must end with what it was served.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::task::block_in_place;
use tower_weir::{Key, Limit, Quota, RedisConfig};
use weir_tests::{
    Cluster, Fault, Redis, Relay, Sentinels, block_until, ms, patient, until,
    web::{Site, serve},
};

use crate::{
    contenders::route,
    gateway::weir,
    load::{grouped, table},
};

const KEYS: usize = 5000;
const LIMIT: u32 = 1_000_000;

struct Tally {
    served: Vec<AtomicU64>,
    stop: AtomicBool,
}

async fn call(site: Site, tally: Arc<Tally>) {
    while !tally.stop.load(Relaxed) {
        let key = fastrand::usize(..KEYS);
        assert_eq!(site.send("GET /", &[&format!("x-user: {key}")], "").await.status, 200);
        tally.served[key].fetch_add(1, Relaxed);
    }
}

/// `store` is the gateways' way to Redis, and `direct` is the auditor's.
async fn audit(name: &str, store: &str, direct: RedisConfig, disturb: impl FnOnce()) {
    let folder = tempfile::tempdir().unwrap();
    let upstream = serve(route()).await;
    let file =
        format!("[store]\n{store}\n[[limit]]\nname = 'api'\nrate = '{LIMIT}/month'\nkey = 'id:x-user'");
    let mut gateways = [(); 3].map(|()| weir(folder.path(), upstream.port(), &file));
    let tally =
        Arc::new(Tally { served: (0..KEYS).map(|_| AtomicU64::new(0)).collect(), stop: false.into() });
    let sites = gateways.iter().cycle().take(48).map(|(_, port)| Site::new(([127, 0, 0, 1], *port).into()));
    let callers = Vec::from_iter(sites.map(|site| tokio::spawn(call(site, tally.clone()))));
    block_in_place(|| {
        pause(1500);
        disturb();
        pause(1000);
    });
    tally.stop.store(true, Relaxed);
    join_all(callers).await.into_iter().for_each(Result::unwrap);
    for (gateway, _) in &mut gateways {
        gateway.signal("TERM");
        until("the gateway has flushed", async || gateway.exit_status().is_some()).await;
    }

    let auditor = patient().redis(direct).unwrap();
    let limit = Limit::new("api", Quota::per_month(LIMIT));
    let read = async |key: usize| auditor.peek(&limit, &Key::id(key)).await.unwrap().used();
    let billed: Vec<u64> = stream::iter(0..KEYS).map(read).buffered(256).collect().await;
    let served = Vec::from_iter(tally.served.iter().map(|count| count.load(Relaxed)));
    let excess =
        |of: &[u64], over: &[u64]| of.iter().zip(over).map(|(a, b)| a.saturating_sub(*b)).sum::<u64>();
    let (lost, doubled) = (excess(&served, &billed), excess(&billed, &served));
    println!("| {name} | {} | {lost} | {doubled} |", grouped(served.iter().sum::<u64>() as f64));
    assert_eq!((lost, doubled), (0, 0), "{}", gateways[0].0.output());
}

fn pause(time: u64) {
    std::thread::sleep(ms(time));
}

fn list(servers: &[Redis]) -> String {
    format!("{:?}", Vec::from_iter(servers.iter().map(Redis::url)))
}

pub async fn run() {
    table("Three gateways and 5,000 monthly keys", "fault | served | units lost | units doubled");

    let redis = Redis::start();
    let relay = Relay::start(redis.port, Fault::None);
    let flap = || {
        for _ in 0..20 {
            relay.set(Fault::Down);
            pause(fastrand::u64(100..700));
            relay.set(Fault::None);
            pause(fastrand::u64(100..700));
        }
    };
    audit("20 flaps of a proxy", &format!("url = '{}'", relay.url()), redis.url().into(), flap).await;

    let cluster = Cluster::start(false);
    let reshard = || (0..1000).for_each(|slot| cluster.move_slot(slot, 0, 1));
    audit(
        "1,000 Cluster slots move",
        &format!("cluster = {}", list(&cluster.nodes)),
        cluster.config(),
        reshard,
    )
    .await;

    let mut group = Sentinels::start();
    let store = format!("sentinel = {{ master = 'main', urls = {} }}", list(&group.sentinels));
    let direct = group.replica.url().into();
    // The replica gets every write before the primary goes, so Redis itself loses nothing.
    let fail_over = || {
        group.primary.run("CLIENT PAUSE 60000 WRITE");
        let written = group.primary.number("master_repl_offset");
        block_until("the replica has it all", || group.replica.number("slave_repl_offset") >= written);
        group.primary.process.kill();
        block_until("the replica is promoted", || group.replica.is_primary());
    };
    audit("A clean Sentinel failover", &store, direct, fail_over).await;
}
