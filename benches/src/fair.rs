//! Tenants that share one limit, on three instances.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::future::join_all;
use tokio::time::{Instant, interval, sleep};
use tower_weir::{Charge, Key, Limit, Limiter, Quota};
use weir_tests::{Redis, ms};

use crate::{
    contenders::limiter,
    load::{MANY_KEYS, Subject, Work, quantile, rounds, table},
    plot,
};

/// The rate a second, and the slots. A request holds its slot for about a second.
const LIMIT: u64 = 200;

#[derive(Clone, Copy)]
struct Tenant {
    weight: u32,
    per_second: f64,
    cost: u64,
    from_second: usize,
}

const FLOOD: Tenant = Tenant { weight: 1, per_second: 20.0 * LIMIT as f64, cost: 1, from_second: 0 };

/// For each tenant, the units that it asked for and got in each second.
type Counts = Vec<Vec<[u64; 2]>>;

struct Fleet {
    instances: [Limiter; 3],
    /// The most slots that were in flight, and the most by which any time's units passed the burst and the rate.
    most_in_flight: Arc<AtomicU64>,
    most_over: std::cell::Cell<f64>,
}

impl Fleet {
    async fn run(&self, quota: Quota, is_fair: bool, tenants: &[Tenant], seconds: usize) -> Counts {
        let (limit, start) = (Limit::new(fastrand::u64(..).to_string(), quota), Instant::now());
        let (mut requests, mut sent, mut ticks) = (Vec::new(), vec![0.0; tenants.len()], interval(ms(1)));
        let (in_flight, has_slots) = (Arc::new(AtomicU64::new(0)), quota == Quota::concurrent(LIMIT as u32));
        while start.elapsed().as_secs() < seconds as u64 {
            ticks.tick().await;
            let (now, mut due) = (start.elapsed().as_secs_f64().min(seconds as f64 - 1e-6), Vec::new());
            for (number, tenant) in tenants.iter().enumerate() {
                while sent[number] < (now - tenant.from_second as f64) * tenant.per_second {
                    sent[number] += 1.0;
                    due.push(number);
                }
            }
            fastrand::shuffle(&mut due);
            for number in due {
                let Tenant { weight, cost, .. } = tenants[number];
                let charge = Charge::new(&limit, &Key::global()).cost(cost);
                let charge = if is_fair { charge.fair_to(&Key::id(number), weight) } else { charge };
                let limiter = self.instances[fastrand::usize(..3)].clone();
                let (in_flight, most) = (in_flight.clone(), self.most_in_flight.clone());
                requests.push(tokio::spawn(async move {
                    let (told, answered) = (limiter.check_all([charge]).await, start.elapsed().as_secs_f64());
                    if told.is_ok() && has_slots {
                        most.fetch_max(in_flight.fetch_add(cost, Relaxed) + cost, Relaxed);
                        sleep(ms(fastrand::u64(500..=1500))).await;
                        in_flight.fetch_sub(cost, Relaxed);
                    }
                    (number, now, answered, [cost, cost * u64::from(told.is_ok())])
                }));
            }
        }
        let (mut counts, mut admitted) = (vec![vec![[0; 2]; seconds]; tenants.len()], Vec::new());
        for (number, asked, answered, [cost, got]) in join_all(requests).await.into_iter().map(Result::unwrap)
        {
            let count = &mut counts[number][asked as usize];
            *count = [count[0] + cost, count[1] + got];
            admitted.extend((got > 0 && !has_slots).then_some((asked, answered, got as f64)));
        }
        for (first, (asked, ..)) in admitted.iter().enumerate() {
            let (mut units, mut end) = (0.0, 0.0_f64);
            for (_, answered, got) in &admitted[first..] {
                (units, end) = (units + got, end.max(*answered));
                // The burst is a second's units, and Redis's clock is read in whole milliseconds.
                self.most_over.set(self.most_over.get().max(units - LIMIT as f64 * (1.001 + end - asked)));
            }
        }
        counts
    }
}

fn sum(counts: &[[u64; 2]], which: usize) -> f64 {
    counts.iter().map(|count| count[which]).sum::<u64>() as f64
}

/// The percentage of what it asked for that a tenant got.
fn served(counts: &[[u64; 2]]) -> f64 {
    100.0 * sum(counts, 1) / sum(counts, 0)
}

pub async fn run() {
    let redis = [Redis::start()];
    let instances = [(); 3].map(|()| limiter(redis[0].url()));
    let fleet = Fleet { instances, most_in_flight: Arc::default(), most_over: f64::MIN.into() };
    let (bucket, slots) =
        (Quota::per_second(LIMIT as u32).token_bucket(LIMIT).unwrap(), Quota::concurrent(LIMIT as u32));
    let late = Tenant { per_second: LIMIT as f64 / 5.0, from_second: 3, ..FLOOD };
    let large = Tenant { per_second: 0.5, cost: LIMIT * 6 / 100, from_second: 2, ..FLOOD };

    table(
        "A limit of 200, and floods of 20 times that",
        "limit | a flood alone, of the limit | a late tenant, in its first second | in all | weights 1, 2 and 3 | a large request beside ten floods",
    );
    for (name, quota, is_fair) in [
        ("bucket", bucket, false),
        ("fair bucket", bucket, true),
        ("slots", slots, false),
        ("fair slots", slots, true),
    ] {
        let alone =
            sum(&fleet.run(quota, is_fair, &[FLOOD], 10).await[0][3..], 1) / 7.0 / LIMIT as f64 * 100.0;
        let beside = fleet.run(quota, is_fair, &[FLOOD, late], 10).await.remove(1);
        let weighted =
            fleet.run(quota, is_fair, &[1, 2, 3].map(|weight| Tenant { weight, ..FLOOD }), 10).await;
        let got = Vec::from_iter(weighted.iter().map(|counts| sum(&counts[3..], 1)));
        let shares =
            Vec::from_iter(got.iter().map(|one| format!("{:.1}", 100.0 * one / got.iter().sum::<f64>())))
                .join(", ");
        let crowd = [&[large][..], &[Tenant { per_second: FLOOD.per_second / 4.0, ..FLOOD }; 10]].concat();
        let quiet = served(&fleet.run(quota, is_fair, &crowd, 16).await[0]);
        println!(
            "| {name} | {alone:.1}% | {:.1}% | {:.1}% | {shares}% | {quiet:.0}% |",
            served(&beside[3..4]),
            served(&beside)
        );
    }
    table(
        "The pool, in all of those runs",
        "most slots in flight | most units beyond the burst and the rate",
    );
    println!("| {} | {:.1} |", fleet.most_in_flight.load(Relaxed), fleet.most_over.get());

    let story = [
        FLOOD,
        Tenant { from_second: 5, ..late },
        Tenant { per_second: 2.0 * LIMIT as f64, from_second: 10, ..FLOOD },
    ];
    plot::shares([fleet.run(bucket, false, &story, 16).await, fleet.run(bucket, true, &story, 16).await]);
    cost(&fleet.instances[0], &redis).await;
}

#[derive(Clone)]
struct Check {
    limiter: Limiter,
    limit: Limit,
    /// Without any, each client has a plain bucket.
    tenants: Option<u32>,
}

impl Subject for Check {
    async fn admits(&mut self, client: u32) -> bool {
        let charge = match self.tenants {
            Some(tenants) => Charge::new(&self.limit, &Key::global()).fair_to(&Key::id(client % tenants), 1),
            None => Charge::new(&self.limit, &Key::id(client)),
        };
        self.limiter.check_all([charge]).await.is_ok()
    }
}

async fn cost(limiter: &Limiter, redis: &[Redis]) {
    // Its keys outlast a round.
    let limit = Limit::new("pool", Quota::per_second(1).token_bucket(1_000_000_000).unwrap());
    let subjects = [None, Some(100), Some(100_000)].map(|tenants| Check {
        limiter: limiter.clone(),
        limit: limit.clone(),
        tenants,
    });
    let rounds = rounds(&subjects, MANY_KEYS, redis).await;
    table("What a decision costs Redis", "work | µs | × the plain buckets");
    for (name, figures) in ["100,000 plain buckets", "100 tenants", "100,000 tenants"].iter().zip(&rounds) {
        let mut ratios =
            Vec::from_iter(figures.iter().zip(&rounds[0]).map(|(one, plain)| one.redis_us / plain.redis_us));
        let mut times = Vec::from_iter(figures.iter().map(|one| one.redis_us));
        println!("| {name} | {:.1} | {:.2} |", quantile(&mut times, 0.5), quantile(&mut ratios, 0.5));
    }

    redis[0].run("FLUSHALL");
    let brief = Check { limit: Limit::new("pool", Quota::per_second(1_000_000)), ..subjects[2].clone() };
    crate::load::measure(brief, Work { keys: 100_000, ..MANY_KEYS }, redis).await;
    let busy = redis[0].keys().len();
    sleep(ms(3000)).await;
    table("Tenants of a bucket that refills in a second", "keys under load | 3 s later");
    println!("| {busy} | {} |", redis[0].keys().len());
}
