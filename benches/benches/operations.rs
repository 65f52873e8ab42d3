//! Single operations: `cargo bench -p weir-benches`.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use tokio::runtime::Builder;
use tower_weir::{Key, Limit, Limiter, Quota};
use weir_tests::{ALGORITHMS, Redis, quota};

fn check(criterion: &mut Criterion) {
    let (redis, runtime) = (Redis::start(), Builder::new_current_thread().enable_all().build().unwrap());
    for (store, limiter) in [("memory", Limiter::in_memory()), ("redis", redis.limiter())] {
        for algorithm in ALGORITHMS {
            // 10,000 a millisecond, so that every request is admitted.
            let (limit, key) = (Limit::new("api", quota(algorithm, 10_000, 1)), Key::global());
            criterion.bench_function(&format!("check/{store}/{algorithm}"), |bencher| {
                bencher.to_async(&runtime).iter(|| limiter.check(&limit, &key));
            });
        }
    }
}

fn values(criterion: &mut Criterion) {
    criterion.bench_function("key/ip", |bencher| bencher.iter(|| Key::ip(black_box([203, 0, 113, 7]))));
    criterion.bench_function("key/secret", |bencher| bencher.iter(|| Key::secret(black_box([7; 40]))));
    criterion.bench_function("quota/parse", |bencher| bencher.iter(|| black_box("5/15min").parse::<Quota>()));
}

criterion_group!(benches, check, values);
criterion_main!(benches);
