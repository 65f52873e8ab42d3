//! Kvrocks, which speaks Redis's protocol and keeps its data on disk.

use std::process::Command;

use tower_weir::{Charge, Key, Limit, Quota};
use weir_tests::{Process, free_port, ms, patient, until};

use crate::limiter::{burst, key};

#[tokio::test]
async fn every_kind_of_limit_is_exact_across_instances() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let mut command = Command::new("kvrocks");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--dir"]).arg(folder.path());
    let _server = Process::spawn(&mut command);
    let [one, other] = [(); 2].map(|()| patient().redis(format!("redis://127.0.0.1:{port}")).unwrap());
    until("it answers", async || one.ping().await.is_ok() && other.ping().await.is_ok()).await;

    let rates = [
        "20/d",
        "20/d sliding-log",
        "20/365d sliding-counter",
        "20/365d fixed-window",
        "20/d token-bucket",
        "20/year",
    ];
    for rate in rates {
        let limit = Limit::new("a", rate.parse().unwrap());
        let key = key();
        let admitted = tokio::join!(burst(&one, &limit, &key, 30), burst(&other, &limit, &key, 30));
        assert_eq!(admitted.0 + admitted.1, 20, "{rate}");
        one.reset(&limit, &key).await.unwrap();
        one.reserve(&limit, &key, 9).await.unwrap().settle_and_wait(2).await.unwrap();
        assert_eq!(other.peek(&limit, &key).await.unwrap().used(), 2, "{rate}");
    }

    let slots = Limit::new("slots", Quota::concurrent(1));
    let _held = one.check(&slots, &key()).await.unwrap();
    other.check(&slots, &key()).await.unwrap_err();
    let pool = Limit::new("pool", "30/s burst 100".parse().unwrap());
    one.check_all([Charge::new(&pool, &Key::global()).fair_to(&key(), 1)]).await.unwrap();
    one.set_override(&slots, &key(), Quota::concurrent(2), Some(ms(60_000))).await.unwrap();
    until("the override has arrived", async || other.check(&slots, &key()).await.is_ok()).await;
}
