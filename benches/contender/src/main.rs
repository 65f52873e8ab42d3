//! One instance of an application, which a benchmark steers line by line. `benches/run` also builds it against the last
//! release, so it uses only what both have.
//!
//! Its arguments are a quota, and the URL of one server or the URLs of a Cluster. Each command prints one number.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::io::{AsyncBufReadExt, BufReader};
use tower_weir::{BoxError, Key, Limit, Limiter, RedisConfig};

const CALLERS: usize = 256;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (quota, urls) = arguments.split_first().ok_or("give a quota and the URLs")?;
    let limit = Limit::new("api", quota.parse()?);
    let limiter = Limiter::redis(match urls {
        [url] => RedisConfig::from(url.as_str()),
        _ => RedisConfig::cluster(urls),
    })?;

    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let number = match Vec::from_iter(line.split(' '))[..] {
            ["visit", keys] => visit(&limiter, &limit, keys.parse()?).await,
            ["load", keys, ms] => {
                load(&limiter, &limit, keys.parse()?, Duration::from_millis(ms.parse()?)).await
            }
            ["catch-up"] => catch_up(&limiter).await,
            _ => return Err(format!("unknown command {line:?}").into()),
        };
        println!("{number}");
    }
    Ok(())
}

/// Makes one request on each key, and returns how many were admitted.
async fn visit(limiter: &Limiter, limit: &Limit, keys: u32) -> usize {
    let check = async |key: u32| limiter.check(limit, &Key::id(key)).await.is_ok();
    let results = stream::iter(0..keys).map(check).buffer_unordered(CALLERS);
    results.filter(|is_admitted| std::future::ready(*is_admitted)).count().await
}

/// Makes requests on random keys for this `time`, and returns how many Redis admitted.
async fn load(limiter: &Limiter, limit: &Limit, keys: u32, time: Duration) -> usize {
    let end = Instant::now() + time;
    let call = async |_| {
        let mut admitted = 0;
        while Instant::now() < end {
            let result = limiter.check(limit, &Key::id(fastrand::u32(..keys))).await;
            admitted += usize::from(result.is_ok_and(|allowed| allowed.store_error().is_none()));
        }
        admitted
    };
    join_all((0..CALLERS).map(call)).await.into_iter().sum()
}

/// Returns the milliseconds from when Redis answers until nothing is pending.
async fn catch_up(limiter: &Limiter) -> usize {
    let pause = || tokio::time::sleep(Duration::from_millis(2));
    while limiter.ping().await.is_err() {
        pause().await;
    }
    let start = Instant::now();
    while limiter.health().owed() > 0 {
        pause().await;
    }
    start.elapsed().as_millis() as usize
}
