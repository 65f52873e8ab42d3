//! Changes to the file that come with a restart, and not with a reload.

use weir_tests::Redis;

use super::{Gateway, file, folder_with, limit, mirror, run_in, store};

#[tokio::test]
async fn what_a_removed_override_admitted_is_no_debt() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let usual = format!("{}{}key = 'bearer'\n", store(&redis), limit("1/10min burst 5"));
    let raised =
        Gateway::start(upstream, &format!("{usual}cost = 5\noverrides = {{ k = '1/10min burst 200' }}"));
    for _ in 0..30 {
        assert_eq!(raised.site.send("GET /", &["authorization: Bearer k"], "").await.status, 200);
    }
    let denied = Gateway::start(upstream, &usual).site.send("GET /", &["authorization: Bearer k"], "").await;
    assert!(denied.status == 429 && denied.header("retry-after").parse::<u32>().unwrap() <= 600);
}

#[tokio::test]
async fn a_billing_period_cannot_get_another_kind_of_key() {
    let (redis, upstream) = (Redis::start(), mirror().await.0);
    let keyed = |key: &str| format!("{}{}key = '{key}'", store(&redis), limit("100/month"));
    drop(Gateway::start(upstream, &keyed("id:x-org")));
    let folder = folder_with(&[("weir.toml", &file(upstream, &keyed("header:x-org")))]);
    run_in(&folder, "serve").says(1, &["would refill every customer's quota", "rename the limit"]);
    drop(Gateway::start(upstream, &keyed("id:x-team")));
}

#[tokio::test]
async fn a_new_override_keeps_the_credits_and_the_billing_day_of_the_one_before() {
    let redis = Redis::start();
    let gateway =
        Gateway::start(mirror().await.0, &format!("{}{}key = 'id:x-org'", store(&redis), limit("100/month")));
    let set = |rate: &str| {
        let mut command = super::weir();
        super::Output::of(command.current_dir(&gateway.folder).args([
            "override",
            "weir.toml",
            "api",
            "acme",
            "--rate",
            rate,
        ]))
    };
    set("100/month starts 15 credits 30").says(0, &[]);
    set("500/month").says(0, &["500/month", "starts 15", "credits 30"]);
    gateway.site.send("GET /", &["x-org: acme"], "").await;
    gateway.command("usage api acme --json").says(0, &["-15T00:00:00Z"]);
}
