//! The load driver: callers that each send their next request when the last is answered.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::ConnectInfo, http::Request};
use futures_util::future::join_all;
use tower::ServiceExt;
use weir_tests::{Redis, ms};

pub const ROUNDS: usize = 5;
const WARM_UP: Duration = ms(400);
const MEASURED: Duration = ms(1600);

#[derive(Clone, Copy)]
pub struct Work {
    pub callers: usize,
    /// Each request is from one of this many clients, at random.
    pub keys: u32,
}

pub const MANY_KEYS: Work = Work { callers: 256, keys: 100_000 };

pub fn address(client: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0A00_0000 + client)
}

/// Something that admits or denies a client's request.
pub trait Subject: Clone + Send + 'static {
    fn admits(&mut self, client: u32) -> impl Future<Output = bool> + Send;
}

impl Subject for Router {
    async fn admits(&mut self, client: u32) -> bool {
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((address(client), 50_000))));
        // `axum::serve` clones the router for each request too.
        let Ok(response) = self.clone().oneshot(request).await;
        assert!(matches!(response.status().as_u16(), 200 | 429), "{response:?}");
        response.status().is_success()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub redis_us: f64,
    pub script_us: f64,
    pub calls_per_second: f64,
    /// These two include the warm-up.
    pub admitted: f64,
    pub sent: f64,
}

impl Figures {
    pub const HEADER: &str =
        "decisions/s | p50 µs | p99 µs | Redis µs each | Redis calls/s | admitted of sent";

    pub fn median(rounds: &[Self]) -> Self {
        let of = |field: fn(&Self) -> f64| quantile(&mut rounds.iter().map(field).collect::<Vec<_>>(), 0.5);
        Self {
            per_second: of(|f| f.per_second),
            p50_us: of(|f| f.p50_us),
            p99_us: of(|f| f.p99_us),
            redis_us: of(|f| f.redis_us),
            script_us: of(|f| f.script_us),
            calls_per_second: of(|f| f.calls_per_second),
            admitted: of(|f| f.admitted),
            sent: of(|f| f.sent),
        }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [rate, p99, calls, admitted, sent] =
            [self.per_second, self.p99_us, self.calls_per_second, self.admitted, self.sent].map(grouped);
        write!(
            f,
            "{rate} | {:.1} | {p99} | {:.2} | {calls} | {admitted} of {sent}",
            self.p50_us, self.redis_us
        )
    }
}

pub fn grouped(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub fn quantile(values: &mut [f64], quantile: f64) -> f64 {
    let place = ((values.len() - 1) as f64 * quantile).round() as usize;
    *values.select_nth_unstable_by(place, f64::total_cmp).1
}

pub fn table(title: &str, header: &str) {
    println!("\n### {title}\n\n| {header} |\n|{}", "---|".repeat(header.split('|').count()));
}

/// The servers' CPU seconds, script calls and µs in scripts so far.
fn usage(servers: &[Redis]) -> (f64, f64, f64) {
    let cpu = servers.iter().map(|redis| redis.number("used_cpu_sys") + redis.number("used_cpu_user"));
    let in_scripts = |redis: &Redis| {
        let stats = redis.info("cmdstat_evalsha").unwrap_or_default();
        stats.split(['=', ',']).nth(3).map_or(0.0, |micros| micros.parse().unwrap())
    };
    (
        cpu.sum(),
        servers.iter().map(Redis::script_calls).sum::<u64>() as f64,
        servers.iter().map(in_scripts).sum(),
    )
}

/// One round. It runs on the keys that `servers` already hold.
pub async fn measure(subject: impl Subject, work: Work, servers: &[Redis]) -> Figures {
    let start = Instant::now();
    let callers: Vec<_> =
        (0..work.callers).map(|_| tokio::spawn(call(subject.clone(), work.keys, start))).collect();
    tokio::time::sleep_until((start + WARM_UP).into()).await;
    let before = usage(servers);
    let results: Vec<_> = join_all(callers).await.into_iter().map(Result::unwrap).collect();
    let after = usage(servers);

    let mut latencies: Vec<f64> =
        results.iter().flat_map(|(latencies, ..)| latencies).map(|&ns| f64::from(ns) / 1e3).collect();
    let decisions = latencies.len() as f64;
    Figures {
        per_second: decisions / MEASURED.as_secs_f64(),
        p50_us: quantile(&mut latencies, 0.5),
        p99_us: quantile(&mut latencies, 0.99),
        redis_us: (after.0 - before.0) * 1e6 / decisions,
        script_us: (after.2 - before.2) / decisions,
        calls_per_second: (after.1 - before.1) / MEASURED.as_secs_f64(),
        admitted: results.iter().map(|result| result.1).sum::<u32>().into(),
        sent: results.iter().map(|result| result.2).sum::<u32>().into(),
    }
}

/// The measured latencies in nanoseconds, and how many requests were admitted and sent.
async fn call(mut subject: impl Subject, keys: u32, start: Instant) -> (Vec<u32>, u32, u32) {
    let (mut latencies, mut admitted, mut sent, mut rng) = (Vec::new(), 0, 0, fastrand::Rng::new());
    let mut sent_at = Instant::now();
    while sent_at < start + WARM_UP + MEASURED {
        let client = rng.u32(..keys);
        admitted += u32::from(subject.admits(client).await);
        sent += 1;
        let answered_at = Instant::now();
        if answered_at >= start + WARM_UP {
            latencies.push((answered_at - sent_at).as_nanos().min(u32::MAX.into()) as u32);
        }
        sent_at = answered_at;
        // A caller whose answers need no waiting would otherwise keep its thread, as no server does.
        if sent % 16 == 0 && latencies.last().is_none_or(|&ns| ns < 20_000) {
            tokio::task::yield_now().await;
            sent_at = Instant::now();
        }
    }
    (latencies, admitted, sent)
}

/// Creates the keys, so that a round measures a steady state and not the growth of tables.
async fn visit_every_key(subject: &impl Subject, work: Work) {
    let count @ 2.. = work.keys else { return };
    let caller = |first| {
        let mut subject = subject.clone();
        tokio::spawn(async move {
            for client in (first..count).step_by(1000) {
                subject.admits(client).await;
            }
        })
    };
    join_all((0..1000).map(caller)).await.into_iter().for_each(Result::unwrap);
}

/// The medians for each subject. They take turns, so that the machine's moods fall on all alike.
pub async fn in_turn<S: Subject>(subjects: &[S], work: Work, servers: &[Redis]) -> Vec<Figures> {
    rounds(subjects, work, servers).await.iter().map(|rounds| Figures::median(rounds)).collect()
}

/// Each subject's figures in each round.
pub async fn rounds<S: Subject>(subjects: &[S], work: Work, servers: &[Redis]) -> Vec<Vec<Figures>> {
    let mut rounds = vec![Vec::new(); subjects.len()];
    for _ in 0..ROUNDS {
        for (subject, rounds) in subjects.iter().zip(&mut rounds) {
            servers.iter().for_each(|redis| redis.run("FLUSHALL"));
            visit_every_key(subject, work).await;
            rounds.push(measure(subject.clone(), work, servers).await);
        }
    }
    rounds
}

/// Starts `per_second` requests for one client, evenly and whatever becomes of the earlier ones.
/// Gives each one's latency in µs, and whether it was admitted.
pub async fn paced(subject: impl Subject, per_second: u32, time: Duration) -> Vec<(f64, bool)> {
    let (start, mut requests, mut ticks) = (Instant::now(), Vec::new(), tokio::time::interval(ms(1)));
    while start.elapsed() < time {
        ticks.tick().await;
        while (requests.len() as f64) < start.elapsed().as_secs_f64() * f64::from(per_second) {
            let (mut subject, sent_at) = (subject.clone(), Instant::now());
            requests.push(tokio::spawn(async move {
                let admitted = subject.admits(0).await;
                (sent_at.elapsed().as_secs_f64() * 1e6, admitted)
            }));
        }
    }
    join_all(requests).await.into_iter().map(Result::unwrap).collect()
}
