//! Files at and past the stated limits.

use tower_weir::{Level, config::Config};
use weir_tests::{diagnostics, web::call_from};

use crate::limiter::says;

const LIMIT: &str = "[[limit]]\nname = 'api'\nrate = '0/s'\n";

fn list(count: u32, item: impl Fn(u32) -> String) -> String {
    format!("[{}]", Vec::from_iter((0..count).map(|n| format!("'{}'", item(n)))).join(","))
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let cases = [
        (format!("limit = [{}]", "{a=1},".repeat(2_700_000)), "over 100000 tables"),
        ("a.a.a.a.a.a.a.a.a = 1\n".repeat(700_000), "over 100000 tables"),
        (format!("a = [{}]", "1,".repeat(8_000_000)), "over 2000000 words"),
        ("\n".repeat(16_000_000), "over 2000000 words"),
        (format!("{LIMIT}paths = {}", list(5000, |n| format!("/{n}").repeat(60))), "over 200000 segments"),
        (format!("{LIMIT}paths = {}", list(300, |n| format!("/{n}-{{id}}"))), "over 256 paths"),
        (format!("{LIMIT}key = {}", list(17, |_| "ip".to_owned())), "up to 16 parts"),
    ];
    for (text, words) in cases {
        says(Config::parse(&text), &["<rules>:", words]);
    }
}

#[tokio::test]
async fn long_lists_of_networks_are_taken_whole() {
    let addresses =
        |first: u32| list(100_000, |n| std::net::Ipv4Addr::from((first << 24) + 2 * n).to_string());
    let text =
        format!("{LIMIT}[client_ip]\ntrusted_proxies = {}\n[exempt]\nips = {}", addresses(10), addresses(11));
    assert_eq!(diagnostics(&Config::parse(&text).unwrap(), Level::Warning), [""; 0]);
    let app = super::app(&text);
    for (peer, client, status) in
        [("10.1.0.2", "11.2.0.4", 200), ("10.1.0.3", "11.2.0.4", 429), ("10.1.0.2", "11.2.0.5", 429)]
    {
        assert_eq!(call_from(&app, peer, "/", &[&format!("x-forwarded-for: {client}")]).await.status, status);
    }
}
