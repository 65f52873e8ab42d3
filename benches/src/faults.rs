//! Three gateways under load, while instances are paused and Redis is killed. Every admission above the
//! limit must be one that the metrics report as uncounted, or one whose count died with Redis.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::{task::block_in_place, time::sleep};
use weir_tests::{
    Process, Redis, free_port, ms,
    web::{Site, serve},
};

use crate::{
    contenders::route,
    gateway::weir,
    load::{grouped, table},
};

const KEYS: u64 = 50;
const LIMIT: u64 = 100;
const LENGTH: Duration = ms(60_000);

fn site(port: u16) -> Site {
    Site::new(([127, 0, 0, 1], port).into())
}

/// Gives how many requests were sent, and how many admitted.
async fn send_until(site: Site, end: Instant) -> [u64; 2] {
    let (mut sent, mut admitted) = (0, 0);
    while Instant::now() < end {
        let status = site.get(&format!("/?key={}", fastrand::u64(..KEYS))).await.status;
        assert!(matches!(status, 200 | 429), "{status}");
        sent += 1;
        admitted += u64::from(status == 200);
        sleep(ms(2)).await;
    }
    [sent, admitted]
}

/// The sum of the counts. It reads the stored bytes, because scripts may be paused.
fn counted(redis: &Redis) -> u64 {
    let count = |key: &String| {
        let (state, mut count): (Vec<u8>, _) = (redis.get(&format!("GET {key}")), [0; 8]);
        count[..6].copy_from_slice(&state[12..18]);
        u64::from_le_bytes(count)
    };
    let counts = Vec::from_iter(redis.keys().iter().filter(|key| key.contains(":api:")).map(count));
    assert!(counts.iter().all(|&count| count <= LIMIT), "Redis admitted over the limit");
    counts.iter().sum()
}

#[derive(Default)]
struct Damage {
    pauses: u32,
    kills: u32,
    lost: u64,
}

fn break_things(redis: &mut Redis, instances: &[&Process], end: Instant) -> Damage {
    let (mut damage, wait) = (Damage::default(), |range| std::thread::sleep(ms(fastrand::u64(range))));
    while Instant::now() + ms(3000) < end {
        wait(200..1000);
        if fastrand::u32(..8) == 0 {
            // With writes paused, no charge can slip in between reading the counts and the kill.
            redis.run("CLIENT PAUSE 10000 WRITE");
            damage.lost += counted(redis);
            redis.process.kill();
            wait(100..1500);
            redis.restart();
            damage.kills += 1;
        } else {
            let instance = instances[fastrand::usize(..instances.len())];
            instance.signal("STOP");
            wait(100..1000);
            instance.signal("CONT");
            damage.pauses += 1;
        }
    }
    damage
}

/// The series of `weir_uncounted_total` that are not zero, by reason.
async fn uncounted(admin: u16) -> Vec<(String, u64)> {
    let series = |line: &str| {
        let (reason, count) = line.strip_prefix("weir_uncounted_total{reason=\"")?.split_once("\"} ")?;
        Some((reason.to_owned(), count.parse().ok().filter(|&count| count > 0)?))
    };
    site(admin).get("/metrics").await.body.lines().filter_map(series).collect()
}

pub async fn run() {
    let (folder, mut redis, upstream) = (tempfile::tempdir().unwrap(), Redis::start(), serve(route()).await);
    let admins = [(); 3].map(|()| free_port());
    let instances = admins.map(|admin| {
        let file = format!(
            "admin = '127.0.0.1:{admin}'\n[store]\nurl = '{}'\non_failure = 'open'\n\
             [[limit]]\nname = 'api'\nrate = '{LIMIT}/366d'\nalgorithm = 'fixed-window'\nkey = 'query:key'",
            redis.url()
        );
        weir(folder.path(), upstream.port(), &file)
    });

    let end = Instant::now() + LENGTH;
    let sites = instances.iter().cycle().take(48).map(|(_, port)| site(*port));
    let callers = Vec::from_iter(sites.map(|site| tokio::spawn(send_until(site, end))));
    let processes = instances.each_ref().map(|(process, _)| process);
    let Damage { pauses, kills, lost } = block_in_place(|| break_things(&mut redis, &processes, end));
    let results = Vec::from_iter(join_all(callers).await.into_iter().map(Result::unwrap));
    let [sent, admitted] = [0, 1].map(|field| results.iter().map(|result| result[field]).sum::<u64>());

    let mut reasons = std::collections::BTreeMap::<String, u64>::new();
    for (reason, count) in join_all(admins.map(uncounted)).await.concat() {
        *reasons.entry(reason).or_default() += count;
    }
    let limit = KEYS * LIMIT;
    // `store_lost` counts each loss of data that an instance has noticed, and not requests.
    let requests = reasons.iter().filter(|(reason, _)| *reason != "store_lost");
    let uncounted: u64 = requests.map(|(_, count)| count).sum();
    let unexplained = admitted.saturating_sub(counted(&redis) + lost + uncounted);
    table(
        &format!(
            "Three gateways for a minute, with {pauses} pauses of an instance and {kills} kills of Redis"
        ),
        "sent | admitted | limit | uncounted, by the metrics | lost with Redis | unexplained",
    );
    let figures = [sent, admitted, limit, uncounted, lost, unexplained].map(|figure| grouped(figure as f64));
    println!("| {} |\n\nUncounted, by reason: {reasons:?}", figures.join(" | "));
    assert_eq!(unexplained, 0, "some admissions were neither counted nor reported");
}
