use weir_tests::{Redis, web::Site};

use super::{Gateway, limit, mirror, store};

fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("weir_"))
}

#[tokio::test]
async fn every_metric_that_the_alerts_and_the_dashboard_name_is_served() {
    let redis = Redis::start();
    let rest = format!("admin = '127.0.0.1:0'{}{}key = 'bearer'", store(&redis), limit("5/day"));
    let mut gateway = Gateway::start(mirror().await.0, &rest);
    let admin = Site::new(gateway.process.address_after("serving /metrics"));
    gateway.site.get("/").await;
    let scraped = admin.get("/metrics").await.body;
    let samples = Vec::from_iter(scraped.lines().filter(|line| !line.starts_with('#'))).join("\n");
    let served = Vec::from_iter(metric_names(&samples));

    for file in [
        include_str!("../../../../monitoring/alerts.yml"),
        include_str!("../../../../monitoring/dashboard.json"),
    ] {
        assert!(metric_names(file).count() > 5);
        assert_eq!(Vec::from_iter(metric_names(file).filter(|name| !served.contains(name))), [""; 0]);
    }
}

#[tokio::test]
async fn a_reload_drops_the_series_of_the_limits_that_it_removes() {
    let upstream = mirror().await.0;
    let rest = |name: &str| {
        format!("admin = '127.0.0.1:0'{}{}", limit("5/day"), limit("9/day").replace("api", name))
    };
    let mut gateway = Gateway::start(upstream, &rest("old"));
    let admin = Site::new(gateway.process.address_after("serving /metrics"));
    gateway.site.get("/").await;
    assert!(admin.get("/metrics").await.body.contains(r#"limit="old""#));
    std::fs::write(gateway.path("weir.toml"), super::file(upstream, &rest("new"))).unwrap();
    weir_tests::until("they are gone", async || !admin.get("/metrics").await.body.contains(r#"limit="old""#))
        .await;
    let scraped = admin.get("/metrics").await.body;
    assert!(
        scraped.contains(r#"{limit="api",mode="enforce",outcome="allowed"} 1"#)
            && scraped.contains(r#"limit="new""#)
    );
}
