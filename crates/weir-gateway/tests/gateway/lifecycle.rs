use std::{fs, os::unix::fs::symlink, sync::Arc};

use axum::Router;
use tokio::{net::TcpStream, sync::Semaphore};
use weir_tests::{
    until,
    web::{Site, admitted, serve},
};

use super::{Gateway, file, limit, mirror};

async fn enforces(gateway: &Gateway, limit: usize) {
    until(&format!("the limit is {limit}"), async || {
        gateway.site.get("/").await.header("ratelimit-limit") == limit.to_string()
    })
    .await;
}

#[tokio::test]
async fn every_way_of_changing_the_file_reloads_it() {
    let upstream = mirror().await.0;
    let gateway = Gateway::start(upstream, &limit("1/day"));
    let (path, spare) = (gateway.path("weir.toml"), gateway.path("spare"));
    let text = |n: usize| file(upstream, &limit(&format!("{n}/day")));
    fs::write(&path, text(2)).unwrap();
    enforces(&gateway, 2).await;
    fs::write(&spare, text(3)).unwrap();
    fs::rename(&spare, &path).unwrap();
    enforces(&gateway, 3).await;

    // As Kubernetes does it: the file is a link through `..data`, which is swapped.
    for n in [4, 5] {
        let version = gateway.path(&format!("..{n}"));
        fs::create_dir(&version).unwrap();
        fs::write(version.join("weir.toml"), text(n)).unwrap();
        symlink(&version, &spare).unwrap();
        fs::rename(&spare, gateway.path("..data")).unwrap();
        if n == 4 {
            symlink("..data/weir.toml", &spare).unwrap();
            fs::rename(&spare, &path).unwrap();
        }
        enforces(&gateway, n).await;
    }
}

#[tokio::test]
async fn a_bad_file_keeps_the_old_rules_and_a_restart_is_asked_for_by_name() {
    let ((upstream, _), (other, reached)) = (mirror().await, mirror().await);
    let gateway = Gateway::start(upstream, &limit("7/day"));
    let path = gateway.path("weir.toml");
    fs::write(&path, file(upstream, &limit("1/3 months"))).unwrap();
    gateway.logs("weir.toml:6: rate: invalid rate", 1).await;
    fs::write(&path, "").unwrap();
    gateway.logs("`upstream` is missing", 1).await;
    fs::remove_file(&path).unwrap();
    gateway.logs("cannot read the file", 1).await;
    assert_eq!(gateway.site.get("/").await.header("ratelimit-limit"), "7");

    let rest = format!("admin = '127.0.0.1:0'\n[store]\nurl = 'redis://127.0.0.1:1'{}", limit("8/day"));
    fs::write(&path, file(other, &rest)).unwrap();
    gateway.logs("reloaded", 1).await;
    let log = gateway.process.output();
    assert!(
        log.contains("restart to apply setting=\"admin\"")
            && log.contains("[store]")
            && !log.contains("\"listen\""),
        "{log}"
    );
    assert_eq!(gateway.site.get("/").await.header("ratelimit-remaining"), "6");
    assert_eq!(reached.load(std::sync::atomic::Ordering::SeqCst), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn reloads_under_load_drop_no_request_and_refill_nothing() {
    let upstreams = [mirror().await.0, mirror().await.0];
    let gateway = Gateway::start(upstreams[0], &limit("1000/day"));
    let (sites, mut total) = ([gateway.site.clone()], 0);
    for round in 1..=8 {
        let reload = async {
            tokio::task::yield_now().await;
            let before = gateway.process.output().matches("reloaded").count();
            fs::write(gateway.path("spare"), file(upstreams[round % 2], &limit("1000/day"))).unwrap();
            fs::rename(gateway.path("spare"), gateway.path("weir.toml")).unwrap();
            gateway.process.signal("HUP");
            gateway.logs("reloaded", before + 1).await;
        };
        total += tokio::join!(admitted(&sites, 200), reload).0;
    }
    assert_eq!(total, 1000);
}

#[tokio::test]
async fn sighup_reloads_a_file_that_has_not_changed() {
    let gateway = Gateway::start(mirror().await.0, "");
    gateway.process.signal("HUP");
    gateway.logs("reloaded", 1).await;
}

#[tokio::test]
async fn failed_reloads_and_upstream_errors_are_measured() {
    let dead = ([127, 0, 0, 1], weir_tests::free_port()).into();
    let mut gateway = Gateway::start(dead, "admin = '127.0.0.1:0'");
    let admin = Site::new(gateway.process.address_after("serving /metrics"));
    fs::write(gateway.path("weir.toml"), file(admin.address, "")).unwrap();
    gateway.logs("leads to one of the running listeners", 1).await;
    assert_eq!(gateway.site.get("/metrics").await.status, 502);
    let metrics = admin.get("/metrics").await.body;
    for line in [r#"weir_reloads_total{result="error"} 1"#, r#"weir_upstream_errors_total{status="502"} 1"#] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

/// An upstream that gives a permit on `entered` and then waits for one on `release`.
async fn held() -> (std::net::SocketAddr, Arc<[Semaphore; 2]>) {
    let gates = Arc::new([Semaphore::new(0), Semaphore::new(0)]);
    let own = gates.clone();
    let handler = async move || {
        own[0].add_permits(1);
        drop(own[1].acquire().await);
        "done"
    };
    (serve(Router::new().fallback(handler)).await, gates)
}

#[tokio::test]
async fn sigterm_finishes_requests_in_flight() {
    let (upstream, gates) = held().await;
    let mut gateway = Gateway::start(upstream, "");
    let _idle = TcpStream::connect(gateway.site.address).await.unwrap();
    let (reply, ()) = tokio::join!(gateway.site.get("/"), async {
        drop(gates[0].acquire().await);
        gateway.process.signal("TERM");
        until("it stops accepting", async || TcpStream::connect(gateway.site.address).await.is_err()).await;
        gates[1].add_permits(1);
    });
    assert_eq!(reply.body, "done");
    until("it exits", async || gateway.process.exit_status().is_some()).await;
    assert!(
        gateway.process.exit_status().unwrap().success() && !gateway.process.output().contains("cutting off")
    );
}

#[tokio::test]
async fn the_drain_has_a_limit() {
    let (upstream, gates) = held().await;
    let gateway = Gateway::launch(&file(upstream, ""), |command| {
        command.args(["--drain-timeout", "300ms"]);
    });
    let (reply, ()) = tokio::join!(gateway.raw("GET / HTTP/1.1\r\nHost: a\r\n\r\n"), async {
        drop(gates[0].acquire().await);
        gateway.process.signal("TERM");
    });
    assert_eq!(reply, "");
    gateway.logs("cutting off", 1).await;
}

#[tokio::test]
async fn a_second_signal_stops_at_once() {
    let (upstream, gates) = held().await;
    let gateway = Gateway::start(upstream, "");
    tokio::join!(gateway.raw("GET / HTTP/1.1\r\nHost: a\r\n\r\n"), async {
        drop(gates[0].acquire().await);
        gateway.process.signal("INT");
        gateway.logs("stopping", 1).await;
        gateway.process.signal("INT");
    });
    gateway.logs("second signal", 1).await;
}
