//! Set-ups in which the wrong client would be counted.

use axum::Router;
use http::HeaderName;
use tower_weir::{ClientIp, Key, Level, Rules, internal};
use weir_tests::{Logs, diagnostics, web::call_from};

use super::{in_memory, rule};

const PROXY: &str = "10.0.0.1";

fn behind(header: &'static str, exempt: &[&str]) -> Router {
    let client_ip = ClientIp::behind([PROXY]).unwrap().header(HeaderName::from_static(header));
    in_memory(Rules::builder().client_ip(client_ip).exempt_ips(exempt).rule(rule("api", 1)).build().unwrap())
}

async fn statuses(app: &Router, headers: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for header in headers {
        statuses.push(call_from(app, PROXY, "/", &[header]).await.status);
    }
    statuses
}

#[tokio::test]
async fn cloudfront_always_ends_with_the_port() {
    let addresses = ["2001:db8:a:1:2:3:4:5:46532", "2001:db8:b::5:443", "192.0.2.1:80", "2001:db8:a:1::9:1"];
    let headers = addresses.map(|address| format!("cloudfront-viewer-address: {address}"));
    let app = behind("cloudfront-viewer-address", &[]);
    assert_eq!(statuses(&app, &headers.each_ref().map(String::as_str)).await, [200, 200, 200, 429]);
}

#[test]
fn an_ipv4_client_inside_an_ipv6_address_is_itself() {
    let key = |text: &str| Key::ip(text.parse::<std::net::IpAddr>().unwrap());
    assert_eq!(key("64:ff9b::c633:6401"), key("198.51.100.1"));
    assert_eq!(key("64:ff9b::cb00:7102"), key("203.0.113.2"));
    assert_eq!(key("2001:0:4136:e378:8000:63bf:3fff:fdd2"), key("192.0.2.45"));
    assert_ne!(key("64:ff9b:1::c633:6401"), key("64:ff9b:1::cb00:7102"));
}

#[tokio::test]
async fn an_exempt_proxy_does_not_exempt_the_clients_that_it_fails_to_name() {
    for header in ["x-forwarded-for: unknown", "x-forwarded-for: ", "x-real-ip: 192.0.2.1"] {
        assert_eq!(
            statuses(&behind("x-forwarded-for", &[PROXY]), &[header; 2]).await,
            [200, 429],
            "{header}"
        );
    }
    assert_eq!(statuses(&behind("x-forwarded-for", &[PROXY]), &["user-agent: probe"; 2]).await, [200, 200]);
}

#[tokio::test]
async fn a_trusted_proxy_that_names_no_client_is_warned_of_once() {
    let cases = [
        ("x-forwarded-for: unknown", "no readable address"),
        ("x-real-ip: 192.0.2.1", "only another forwarding header"),
        ("accept: */*", "no forwarding header"),
    ];
    for (header, words) in cases {
        let logs = Logs::capture();
        statuses(&behind("x-forwarded-for", &[]), &[header; 3]).await;
        assert_eq!([logs.count("WARN"), logs.count(words)], [1, 1], "{}", logs.text());
    }
}

#[tokio::test]
async fn a_balancer_that_appends_its_own_address_is_warned_of() {
    for (chain, warnings) in [("192.0.2.N, 198.51.100.1", 1), ("192.0.2.N", 0), ("10.9.9.N, 192.0.2.N", 0)] {
        let (app, logs) = (behind("x-forwarded-for", &[]), Logs::capture());
        for n in 0..30 {
            statuses(&app, &[&format!("x-forwarded-for: {}", chain.replace('N', &n.to_string()))]).await;
        }
        assert_eq!(logs.count("all come to one client"), warnings, "{chain}");
    }
}

#[test]
fn hops_are_counted_from_the_peer_whatever_their_addresses() {
    let cases = [
        (1, "198.51.100.1, 192.0.2.1", "192.0.2.1"),
        (2, "10.9.9.9, 192.0.2.1, 198.51.100.1", "192.0.2.1"),
        (2, "192.0.2.1", "192.0.2.1"),
        (2, "192.0.2.1, garbage", "203.0.113.9"),
    ];
    for (hops, chain, client) in cases {
        let (mut head, _) =
            weir_tests::web::request("/", &[&format!("x-forwarded-for: {chain}")]).into_parts();
        head.extensions.insert(tower_weir::PeerAddr::new(([203, 0, 113, 9], 1).into()));
        let file = tower_weir::config::Config::parse(&format!("[client_ip]\ntrusted_hops = {hops}")).unwrap();
        assert!(diagnostics(&file, Level::Note)[0].contains("safe only if"));
        for client_ip in [&ClientIp::behind_hops(hops).unwrap(), internal::client_ip(&file.rules())] {
            assert_eq!(client_ip.address(&head).unwrap().to_string(), client, "{chain}");
        }
    }
    crate::limiter::says(ClientIp::behind_hops(0), &["1 to 16"]);
}
