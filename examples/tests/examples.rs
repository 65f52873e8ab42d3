//! Runs each example as a process, against a real Redis.

use std::process::Command;

use weir_tests::{
    Process, Redis, until,
    web::{Reply, Site, admitted},
};

fn start(program: &str, redis: Option<&Redis>) -> (Process, Site) {
    let mut command = Command::new(program);
    command.env("PORT", "0").env_remove("REDIS_URL").envs(redis.map(|redis| ("REDIS_URL", redis.url())));
    let mut process = Process::spawn(&mut command);
    let site = Site::new(process.address_after("Try: "));
    (process, site)
}

async fn statuses(site: &Site, count: usize, line: &str, header: &str, body: &'static str) -> Vec<u16> {
    let mut statuses = Vec::new();
    for _ in 0..count {
        statuses.push(site.send(line, &[header], body).await.status);
    }
    statuses
}

#[tokio::test]
async fn basic_counts_in_memory_by_default() {
    let (_process, site) = start(env!("CARGO_BIN_EXE_basic"), None);
    assert_eq!(admitted(&[site], 150).await, 100);
}

#[tokio::test]
async fn two_processes_behind_one_redis_share_one_budget() {
    let redis = Redis::start();
    let [(_one, first), (_other, second)] =
        [(); 2].map(|()| start(env!("CARGO_BIN_EXE_basic"), Some(&redis)));
    assert_eq!(admitted(&[first, second], 400).await, 100);
}

#[tokio::test]
async fn routes() {
    let redis = Redis::start();
    let (_process, site) = start(env!("CARGO_BIN_EXE_routes"), Some(&redis));
    for (line, passes) in
        [("/users/1", 5), ("/users/2", 0), ("/search", 2), ("/files/a", 25), ("/healthz", 25)]
    {
        let statuses = statuses(&site, 25, line, "accept: */*", "").await;
        assert_eq!(statuses.iter().filter(|status| **status == 200).count(), passes, "{line}");
    }
}

#[tokio::test]
async fn plans() {
    let redis = Redis::start();
    let (_process, site) = start(env!("CARGO_BIN_EXE_plans"), Some(&redis));
    for (key, last) in [("free-key", 429), ("pro-key", 200), ("internal-key", 200), ("made-up", 401)] {
        assert_eq!(statuses(&site, 4, "/", &format!("x-api-key: {key}"), "").await[3], last, "{key}");
    }
}

#[tokio::test]
async fn llm() {
    let redis = Redis::start();
    let [(mut one, first), (other, second)] =
        [(); 2].map(|()| start(env!("CARGO_BIN_EXE_llm"), Some(&redis)));
    let (trial, pro) = (["x-api-key: trial-key"], ["x-api-key: pro-key"]);
    let used =
        async |key: &[&str], limit: usize| second.send("/usage", key, ()).await.json()[limit]["used"].clone();
    assert_eq!(first.send("POST /complete", &[], "one").await.status, 401);

    assert_eq!(first.send("POST /complete", &trial, "").await.status, 422);
    until("the estimate is refunded", async || used(&trial, 2).await == 0).await;

    let colleague = ["x-api-key: trial-key-2"];
    let words = async |site: &Site, user: &[&str]| {
        until("the slot is free", async || used(&trial, 1).await == 0).await;
        site.send("POST /complete", user, "a b c d e f").await
    };
    for (site, sent) in [(&first, 6), (&second, 6), (&first, 2)] {
        assert_eq!(words(site, &trial).await.body.lines().count(), sent);
    }
    assert_eq!(words(&first, &trial).await.json()["violated-policies"][0], "user-tokens");
    assert_eq!(used(&trial, 2).await, 14, "an extension that one limit refuses costs nothing in the other");
    assert_eq!(words(&second, &colleague).await.body.lines().count(), 6);
    assert_eq!(words(&first, &colleague).await.json()["violated-policies"][0], "tokens");
    let mails = |percent: u32| {
        (one.output() + &other.output()).matches(&format!("{percent}% of this period")).count()
    };
    until("both mails are sent", async || mails(80) > 0 && mails(100) > 0).await;

    let admin = async |line: &str| second.send(line, &[], ()).await;
    admin("POST /admin/tryco/top-up/10").await;
    assert_eq!(words(&second, &colleague).await.body, "a\nb\nc\nd\ne\nf\n");
    assert_eq!(admin("/admin/tryco").await.json()["credits"], 4);
    assert!(second.send("/usage/days", &trial, ()).await.body.contains("<td>20<td>6</table>"));
    assert_eq!([mails(80), mails(100)], [1, 1]);
    admin("POST /admin/tryco/plan/pro").await;
    assert_eq!(admin("/admin/tryco").await.json()["used"], 0);
    let reported = admin("POST /admin/nightly").await.json();
    assert!(
        reported.as_object().unwrap().values().any(|day| *day == serde_json::json!([20, 6])),
        "{reported}"
    );
    assert_eq!(admin("POST /admin/nightly").await.json(), reported);
    admin("POST /admin/tryco/plan/cancelled").await;
    assert_eq!(words(&second, &colleague).await.status, 429);

    let endless = || second.open("POST /complete", &pro, "word ".repeat(100_000));
    let streams = (endless().await, endless().await);
    let last = first.open("POST /complete", &pro, "word ".repeat(100)).await;
    assert_eq!(second.send("POST /complete", &pro, "one").await.json()["violated-policies"][0], "streams");

    one.signal("TERM");
    assert_eq!(Reply::read(last).await.body.lines().count(), 100);
    until("the instance has stopped", async || one.exit_status().is_some()).await;
    assert_eq!(used(&pro, 1).await, 2);
    drop(streams);
    until("the slots are free", async || used(&pro, 1).await == 0).await;
    assert!(used(&pro, 2).await.as_u64() > Some(100));
}

#[tokio::test]
async fn login() {
    let redis = Redis::start();
    let (_process, site) = start(env!("CARGO_BIN_EXE_login"), Some(&redis));
    let attempts = async |count, form| {
        statuses(&site, count, "POST /login", "content-type: application/x-www-form-urlencoded", form).await
    };
    assert_eq!(attempts(8, "account=alice&password=correct+horse").await, [204; 8]);
    assert_eq!(attempts(6, "account=alice&password=guess").await, [401, 401, 401, 401, 401, 429]);
    assert_eq!(attempts(1, "account=Alice&password=correct+horse").await, [429]);
    assert_eq!(attempts(1, "account=bob&password=correct+horse").await, [204]);
}

#[tokio::test]
async fn grpc() {
    let redis = Redis::start();
    let (_process, site) = start(env!("CARGO_BIN_EXE_grpc"), Some(&redis));
    let site = Site::http2(site.address);
    for status in ["", "", "", "8"] {
        let reply = site
            .send("POST /grpc.health.v1.Health/Check", &["content-type: application/grpc"], "\0\0\0\0\0")
            .await;
        assert_eq!(reply.header("grpc-status"), status);
    }
}

#[tokio::test]
async fn service() {
    let redis = Redis::start();
    let (_process, site) = start(env!("CARGO_BIN_EXE_service"), Some(&redis));
    assert_eq!(
        statuses(&site, 3, "POST /export", "authorization: Bearer alice-token", "").await,
        [200, 200, 429]
    );
}
