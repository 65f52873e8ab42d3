use std::net::IpAddr;

use fastrand::Rng;
use http::{HeaderName, HeaderValue, header::FORWARDED};
use tower_weir::{ClientIp, Key, PeerAddr, Rules};
use weir_tests::{
    Logs,
    web::{call_from, request},
};

use super::{in_memory, rule};

const PROXY: &str = "10.0.0.1";

fn behind_proxy() -> ClientIp {
    ClientIp::behind(["10.0.0.0/8", " fd00::1 ", "::ffff:172.16.0.0/108"]).unwrap()
}

fn client(client_ip: &ClientIp, peer: &str, headers: &[&str]) -> String {
    let (mut parts, _) = request("/", headers).into_parts();
    parts.extensions.insert(PeerAddr::new((peer.parse::<IpAddr>().unwrap(), 1).into()));
    client_ip.address(&parts).unwrap().to_string()
}

#[test]
fn the_client_is_the_first_untrusted_hop_from_the_right() {
    let cases = [
        ("203.0.113.7:50001", "203.0.113.7"),
        ("[2001:db8::1]:443", "2001:db8::1"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("fe80::1%eth0", "fe80::1"),
        ("::ffff:203.0.113.7", "203.0.113.7"),
        ("198.51.100.1, 203.0.113.7, 10.2.0.1, fd00::1, 172.16.3.4", "203.0.113.7"),
        ("é \"garbage, 203.0.113.7,,", "203.0.113.7"),
        ("198.51.100.1, unknown, 10.2.0.1", "10.2.0.1"),
        ("10.3.0.1, 10.2.0.1", "10.3.0.1"),
        ("garbage", PROXY),
        ("", PROXY),
    ];
    for (header, expected) in cases {
        assert_eq!(
            client(&behind_proxy(), PROXY, &[&format!("x-forwarded-for: {header}")]),
            expected,
            "{header}"
        );
    }
    let lines =
        ["x-forwarded-for: 198.51.100.1", "x-forwarded-for: 203.0.113.7", "x-forwarded-for: 10.2.0.1"];
    assert_eq!(client(&behind_proxy(), "::ffff:10.0.0.1", &lines), "203.0.113.7");
    assert_eq!(client(&behind_proxy(), PROXY, &[]), PROXY);
}

#[test]
fn only_the_named_header_counts() {
    let headers = ["x-forwarded-for: 192.0.2.1", "forwarded: for=192.0.2.2", "cf-connecting-ip: 192.0.2.3"];
    for (name, expected) in [
        ("x-forwarded-for", "192.0.2.1"),
        ("forwarded", "192.0.2.2"),
        ("cf-connecting-ip", "192.0.2.3"),
        ("x-real-ip", PROXY),
    ] {
        assert_eq!(client(&behind_proxy().header(HeaderName::from_static(name)), PROXY, &headers), expected);
    }
}

#[test]
fn forwarded_follows_its_rfc() {
    let cases = [
        (r#"For="[2001:db8:cafe::17]:4711""#, "2001:db8:cafe::17"),
        ("for=192.0.2.60;proto=http;by=203.0.113.43, for=10.2.0.1", "192.0.2.60"),
        (r#"for="192.0.2.60:_port""#, "192.0.2.60"),
        (r#"for=192.0.2.60;host="a\",for=198.51.100.1;x=\\""#, "192.0.2.60"),
        (r#"for="198.51.100.1, for=192.0.2.60"#, "192.0.2.60"),
        ("for=198.51.100.1, for=_hidden", PROXY),
        ("for=198.51.100.1, proto=https", PROXY),
    ];
    for (header, expected) in cases {
        assert_eq!(
            client(&behind_proxy().header(FORWARDED), PROXY, &[&format!("forwarded: {header}")]),
            expected,
            "{header}"
        );
    }
}

#[test]
fn nothing_that_a_client_writes_changes_its_address() {
    let mut rng = Rng::with_seed(2);
    let pieces: [&[u8]; 12] =
        [b"10.0.0.9", b"192.0.2.9", b"for=", b",", b";", b"\"", b"\\", b" ", b"[", b":", b"\xff", b"="];
    for _ in 0..30_000 {
        let real = if rng.bool() {
            IpAddr::from([203, 0, 113, rng.u8(..)])
        } else {
            IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, rng.u16(..)])
        };
        let node = if rng.bool() {
            std::net::SocketAddr::new(real, rng.u16(..)).to_string()
        } else {
            real.to_string()
        };
        let (name, appended, hop) = match rng.bool() {
            true => ("forwarded", format!(", for=\"{node}\";proto=http"), ", for=10.1.1.1"),
            false => ("x-forwarded-for", format!(", {node}"), ",10.1.1.1"),
        };
        let mut value: Vec<u8> =
            (0..rng.usize(..12)).flat_map(|_| rng.choice(pieces).unwrap()).copied().collect();
        value.extend((appended + &hop.repeat(rng.usize(..3))).bytes());

        let (mut parts, _) = request("/", &[]).into_parts();
        parts.headers.insert(name, HeaderValue::from_bytes(&value).unwrap());
        parts.extensions.insert(PeerAddr::new(([10, 0, 0, 1], 1).into()));
        assert_eq!(
            behind_proxy().header(HeaderName::from_static(name)).address(&parts),
            Some(real),
            "{:?}",
            parts.headers
        );
    }
}

#[tokio::test]
async fn an_untrusted_peer_has_one_budget_and_causes_one_warning() {
    let (logs, app) = (Logs::capture(), in_memory(rule("api", 1)));
    for (n, status) in [(1, 200), (2, 429), (3, 429)] {
        assert_eq!(
            call_from(&app, PROXY, "/", &[&format!("x-forwarded-for: 192.0.2.{n}")]).await.status,
            status
        );
    }
    assert_eq!(logs.count("trusted proxies"), 1);
}

#[tokio::test]
async fn ipv6_is_grouped_after_ipv4_is_unmapped() {
    let cases = [
        ("::ffff:192.0.2.1", 200, 200),
        ("::ffff:192.0.2.2", 200, 200),
        ("192.0.2.1", 429, 429),
        ("2001:db8:1:2::a", 200, 200),
        ("2001:db8:1:2::b", 429, 429),
        ("2001:db8:1:3::a", 200, 429),
    ];
    let wide = ClientIp::default().ipv6_prefix(48).unwrap();
    let apps = [
        in_memory(rule("api", 1)),
        in_memory(Rules::builder().client_ip(wide).rule(rule("api", 1)).build().unwrap()),
    ];
    for (peer, by_64, by_48) in cases {
        assert_eq!(
            [
                call_from(&apps[0], peer, "/", &[]).await.status,
                call_from(&apps[1], peer, "/", &[]).await.status
            ],
            [by_64, by_48]
        );
        let address = peer.parse().unwrap();
        assert_eq!(ClientIp::default().key(address), Key::ip(address));
    }
}
