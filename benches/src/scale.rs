//! How Weir's own costs grow.

use futures_util::future::join_all;
use tower_weir::{Algorithm, Key, KeyBy, Limit, Limiter, ManualClock, Quota, Rule, Rules};
use weir_tests::{ALGORITHMS, Redis, ms, quota};

use crate::{
    contenders::{limiter, weir, weir_at},
    load::{Figures, MANY_KEYS, ROUNDS, Subject, Work, address, in_turn, measure, table},
};

const DAY: u64 = 86_400_000;

/// `Limiter::check` without HTTP. With a clock, each request moves it a millisecond.
#[derive(Clone)]
struct Bare(Limiter, Limit, Option<ManualClock>);

impl Subject for Bare {
    async fn admits(&mut self, client: u32) -> bool {
        self.2.iter().for_each(|clock| clock.advance(ms(1)));
        self.0.check(&self.1, &Key::ip(address(client))).await.is_ok()
    }
}

async fn fill(limiter: &Limiter, limit: &Limit, keys: u32) {
    for start in (0..keys).step_by(1000) {
        let check = async |client| limiter.check(limit, &Key::ip(address(client))).await.unwrap();
        join_all((start..start + 1000).map(check)).await;
    }
}

async fn rounds(subject: impl Subject, work: Work, redis: &[Redis]) -> Figures {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(measure(subject.clone(), work, redis).await);
    }
    Figures::median(&rounds)
}

pub async fn speed() {
    let redis = [Redis::start()];
    let url = redis[0].url();
    table("Through the router, 100,000 keys", &format!("limit | {}", Figures::HEADER));
    // The leaky bucket drains so fast that it delays nobody.
    let app = |algorithm| {
        weir_at(
            &url,
            quota(algorithm, if algorithm == Algorithm::LeakyBucket { 60_000_000 } else { 100 }, 60_000),
        )
    };
    let three = [
        ("burst", Quota::per_second(50)),
        ("sustained", Quota::per_minute(100)),
        ("daily", Quota::per_day(10_000)),
    ];
    let three =
        three.into_iter().fold(Rules::builder(), |rules, (name, quota)| rules.rule(Rule::new(name, quota)));
    let apps: Vec<_> =
        ALGORITHMS.map(app).into_iter().chain([weir(limiter(&url), three.build().unwrap())]).collect();
    let names = ALGORITHMS.iter().map(Algorithm::to_string).chain(["three sliding windows".to_owned()]);
    for (name, figures) in names.zip(in_turn(&apps, MANY_KEYS, &redis).await) {
        println!("| {name} | {figures} |");
    }

    table("`Limiter::check` alone", &format!("work | {}", Figures::HEADER));
    let bare = |quota| Bare(limiter(&url), Limit::new("api", quota), None);
    let one_key = Work { keys: 1, ..MANY_KEYS };
    println!("| one key, admitted | {} |", rounds(bare(Quota::per_minute(u32::MAX)), one_key, &redis).await);
    for (name, keys) in [("100,000", 100_000), ("1,000,000", 1_000_000)] {
        let subject = bare(Quota::per_day(10_000));
        redis[0].run("FLUSHALL");
        fill(&subject.0, &subject.1, keys).await;
        println!("| {name} stored keys | {} |", rounds(subject, Work { keys, ..MANY_KEYS }, &redis).await);
    }
    println!("| 100,000 keys, a script that only reads and writes them | {} |", floor(&redis).await);
    // One entry joins the log and one leaves it with each request, so it stays full.
    for (name, entries) in [("1,000", 1000), ("10,000", 10_000)] {
        let clock = ManualClock::default();
        let limit = Limit::new("log", quota(Algorithm::SlidingLog, entries, entries));
        let subject = Bare(redis[0].limiter_at(&clock), limit, Some(clock));
        println!(
            "| one caller, a full sliding-log of {name} | {} |",
            rounds(subject, Work { callers: 1, ..one_key }, &redis).await
        );
    }
    rules().await;
}

/// What Redis itself takes, in batches of 64, with no arithmetic and no answers. Figures are per key.
async fn floor(redis: &[Redis]) -> Figures {
    const BATCH: f64 = 64.0;
    #[derive(Clone)]
    struct Floor(redis::aio::MultiplexedConnection);

    impl Subject for Floor {
        async fn admits(&mut self, _: u32) -> bool {
            const SCRIPT: &str = "redis.call('TIME') redis.call('MGET', unpack(KEYS)) \
                                  for i = 1, #KEYS do redis.call('SET', KEYS[i], ARGV[1], 'PX', '60000') end";
            let key = |_| format!("rl:v1:{{ip:{}}}:api:tb60000", address(fastrand::u32(..100_000)));
            let mut command = redis::cmd("EVAL");
            command
                .arg(SCRIPT)
                .arg(BATCH as usize)
                .arg(Vec::from_iter((0..BATCH as usize).map(key)))
                .arg(&[0_u8; 28]);
            command.exec_async(&mut self.0).await.is_ok()
        }
    }

    redis[0].run("FLUSHALL");
    let connection =
        redis::Client::open(redis[0].url()).unwrap().get_multiplexed_async_connection().await.unwrap();
    let each = rounds(Floor(connection), Work { callers: 4, ..MANY_KEYS }, redis).await;
    Figures { per_second: each.per_second * BATCH, redis_us: each.redis_us / BATCH, ..each }
}

async fn rules() {
    let app = |count: u32| {
        let rule = |n: u32| Rule::new(n.to_string(), Quota::per_minute(u32::MAX)).key(KeyBy::ip());
        let pattern = |n: u32| {
            [format!("/api/v1/things{n}/{{id}}"), format!("/{{tenant}}/part{n}/{{*rest}}")][n as usize % 2]
                .clone()
        };
        let rules = (0..count).fold(Rules::builder(), |rules, n| rules.route(&*pattern(n), rule(n)));
        let layer = tower_weir::RateLimitLayer::new(Limiter::in_memory(), rules.build().unwrap());
        let to_a_rule = tower::util::MapRequestLayer::new(|mut request: axum::extract::Request| {
            *request.uri_mut() = axum::http::Uri::from_static("/api/v1/things4/7");
            request
        });
        crate::contenders::finish(crate::contenders::route().layer((to_a_rule, layer)))
    };
    table("Path rules, in memory, one caller", &format!("rules | {}", Figures::HEADER));
    let results = in_turn(&[app(10), app(1000)], Work { callers: 1, keys: 1 }, &[]).await;
    println!("| 10 | {} |\n| 1,000 | {} |", results[0], results[1]);
}

pub async fn size() {
    table("Redis memory per key, by `used_memory`", "state | bytes");
    let fresh = ALGORITHMS.map(|algorithm| (format!("{algorithm}, one request"), algorithm, 100_000, 1));
    let full = [
        ("sliding-window, full (65 entries)".to_owned(), Algorithm::SlidingWindow, 10_000, 130),
        ("sliding-log, 1,000 entries".to_owned(), Algorithm::SlidingLog, 1000, 1000),
    ];
    for (name, algorithm, keys, requests) in fresh.into_iter().chain(full) {
        let (redis, clock) = (Redis::start(), ManualClock::new(ms(DAY)));
        let (limiter, limit) = (redis.limiter_at(&clock), Limit::new("api", quota(algorithm, 1000, 60_000)));
        fill(&limiter, &limit, 1000).await;
        redis.run("FLUSHALL");
        let before = redis.number("used_memory");
        for _ in 0..requests {
            clock.advance(ms(if algorithm == Algorithm::SlidingLog { 1 } else { 700 }));
            fill(&limiter, &limit, keys).await;
        }
        // Let Redis finish growing its tables, and free the old ones.
        tokio::time::sleep(ms(2000)).await;
        println!("| {name} | {:.0} |", (redis.number("used_memory") - before) / f64::from(keys));
    }
}
