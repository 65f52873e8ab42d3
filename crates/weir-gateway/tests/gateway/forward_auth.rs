use std::fs;

use futures_util::future::join_all;
use weir_tests::{free_port, web::Site};

use super::{Gateway, file, folder_with, limit, mirror, run_in};

fn text(rest: &str) -> String {
    format!("forward_auth = '127.0.0.1:0'\nclient_ip.trusted_proxies = '127.0.0.1'\n{rest}")
}

fn frontend(rest: &str) -> Gateway {
    Gateway::launch(&text(rest), |_| {})
}

const CHECK: [&str; 2] = ["x-forwarded-method: POST", "x-forwarded-uri: /login?a=b"];
const NGINX: [&str; 2] = ["x-original-method: POST", "x-original-uri: /login?a=b"];

#[tokio::test]
async fn each_dialect_asks_about_the_same_request() {
    let frontend = frontend(&(limit("3/day") + "paths = '/login'\nmethods = 'POST'\nhosts = 'a.example'"));
    let ask = async |line: &str, headers: &[&str], host: &str| {
        frontend.site.send(line, &[headers, &[host, "x-forwarded-for: 192.0.2.1"]].concat(), ()).await
    };
    let all = async || {
        [
            ask("/check?a=b", &CHECK, "x-forwarded-host: a.example").await,
            ask("POST /envoy/login?a=b", &[], "host: a.example").await,
            ask("/nginx", &NGINX, "host: a.example").await,
        ]
    };
    for (reply, remaining) in all().await.iter().zip(["2", "1", "0"]) {
        assert_eq!((reply.status, &*reply.body, reply.header("ratelimit-remaining")), (200, "", remaining));
    }
    let denied = all().await;
    assert_eq!(denied.each_ref().map(|reply| reply.status), [429, 429, 403]);
    assert_eq!((denied[2].header("x-weir-status"), &*denied[2].body), ("429", ""));
    assert!(denied.iter().all(|reply| !reply.header("retry-after").is_empty()));
    assert_eq!(ask("/check", &CHECK, "host: b.example").await.header("cache-control"), "no-store");
}

#[tokio::test]
async fn a_clients_own_headers_never_choose_the_dialect() {
    let frontend = frontend(&(limit("0/day") + "paths = '/login'"));
    let [forwarded, original] = ["forwarded", "original"].map(|name| format!("x-{name}-uri: /other"));
    assert_eq!(frontend.site.send("/check", &[CHECK[0], CHECK[1], &original], ()).await.status, 429);
    assert_eq!(frontend.site.send("/nginx", &[NGINX[0], NGINX[1], &forwarded], ()).await.status, 403);
    assert_eq!(frontend.site.send("/envoy/login", &[&forwarded, &original], ()).await.status, 429);
}

#[tokio::test]
async fn a_call_that_is_incomplete_or_from_a_stranger_is_refused() {
    let frontend = frontend(&limit("9/day"));
    for (path, headers, status) in [
        ("/check", &CHECK[..1], 400),
        ("/check", &NGINX[..], 400),
        ("/check", &[CHECK[0], CHECK[1], "x-forwarded-uri: /"][..], 400),
        ("/check", &[CHECK[0], CHECK[1], "x-forwarded-host: a", "x-forwarded-host: b"][..], 400),
        ("/check", &[CHECK[0], CHECK[1], "x-forwarded-host: a, b"][..], 400),
        ("/nginx", &CHECK[..], 403),
        ("/", &CHECK[..], 404),
    ] {
        assert_eq!(frontend.site.send(path, headers, ()).await.status, status, "{path} {headers:?}");
    }
    fs::write(frontend.path("weir.toml"), limit("9/day")).unwrap();
    frontend.logs("`forward_auth` is missing", 1).await;
    assert_eq!(frontend.site.send("/check", &CHECK, ()).await.status, 200);
    fs::write(frontend.path("weir.toml"), text(&limit("9/day")).replace("'127.0.0.1'", "'192.0.2.1'"))
        .unwrap();
    frontend.logs("reloaded", 1).await;
    let reply = frontend.site.send("/check", &CHECK, ()).await;
    assert!(reply.status == 403 && reply.body.contains("trusted_proxies"));
}

#[tokio::test]
async fn no_denial_is_a_2xx_and_no_body_is_waited_for() {
    let closed = format!("store = {{ url = 'redis://127.0.0.1:{}', on_failure = 'closed' }}", free_port());
    for (rest, status) in [(limit("0/day"), 429), (closed + &limit("5/day"), 503)] {
        let frontend = frontend(&rest);
        let grpc = [CHECK[0], CHECK[1], "content-type: application/grpc"];
        assert_eq!(frontend.site.send("/check", &grpc, ()).await.status, status);
        let call = "POST /envoy/a HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 9\r\n\r\n";
        assert!(frontend.raw(call).await.starts_with(&format!("HTTP/1.1 {status}")));
    }
}

#[tokio::test]
async fn the_frontends_share_their_counts() {
    let mut gateway = Gateway::start(mirror().await.0, &text(&limit("2/day")));
    let frontend = Site::new(gateway.process.address_after("frontend=\"forward_auth\""));
    assert_eq!(gateway.site.get("/").await.header("ratelimit-remaining"), "1");
    assert_eq!(frontend.send("/check", &CHECK, ()).await.header("ratelimit-remaining"), "0");
}

#[test]
fn limits_that_need_the_response_are_refused_unless_the_proxy_can_apply_them() {
    let check = |text: &str| run_in(&folder_with(&[("weir.toml", text)]), "check");
    for (rest, code) in [(limit("5/day") + "count_statuses = 401", 0), (limit("3 concurrent"), 1)] {
        check(&text(&rest)).says(1, &["weir.toml:", "never sees the response"]);
        check(&file(([127, 0, 0, 1], 1).into(), &text(&rest))).says(code, &["never sees the response"]);
    }
    check("forward_auth = '127.0.0.1:8082'").says(1, &["weir.toml:1", "trusted_proxies"]);
}

#[tokio::test]
async fn every_call_counts_though_the_proxy_counts_only_some_statuses() {
    let mut gateway = Gateway::start(mirror().await.0, &text(&(limit("2/day") + "count_statuses = 401")));
    let frontend = Site::new(gateway.process.address_after("frontend=\"forward_auth\""));
    for status in [200, 200, 429] {
        assert_eq!(frontend.send("/check", &CHECK, ()).await.status, status);
    }
    gateway.command("check").says(0, &["warning: ", "every call counts"]);
}

#[tokio::test]
async fn a_request_that_would_be_held_for_longer_than_a_proxy_waits_gets_429() {
    for (rest, admitted) in [(limit("1/h") + "max_wait = '2h'", 1), (limit("1/3s leaky-bucket burst 500"), 2)]
    {
        let frontend = frontend(&rest);
        frontend.command("check").says(0, &["warning: ", "over 4s gets 429"]);
        let replies = join_all((0..8).map(|_| frontend.site.send("/check", &CHECK, ()))).await;
        let count = |status| replies.iter().filter(|reply| reply.status == status).count();
        assert!(
            (admitted..=admitted + 1).contains(&count(200)) && count(200) + count(429) == 8,
            "{replies:?}"
        );
    }
    let frontend = frontend(&(limit("1/s") + "max_wait = '3s'"));
    assert!(!frontend.command("check").out.contains("warning"));
    for _ in 0..2 {
        assert_eq!(frontend.site.send("/check", &CHECK, ()).await.status, 200);
    }
}

#[tokio::test]
async fn a_queue_that_only_this_frontend_cuts_short_starts_no_block() {
    let frontend = frontend(&(limit("1/3s leaky-bucket burst 500") + "block_for = '15min'"));
    let replies = join_all((0..3).map(|_| frontend.site.send("/check", &CHECK, ()))).await;
    let denied = replies.iter().find(|reply| reply.status == 429).unwrap();
    assert!(denied.header("retry-after").parse::<u64>().unwrap() <= 3);
}
