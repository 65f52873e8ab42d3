use serde_json::json;
use weir_tests::Redis;

use super::{Api, LIMITS, TOKEN, ask, gateway};
use crate::{folder_with, run_in};

const CHANGES: [&str; 6] = ["block", "unblock", "reset", "override", "clear-override", "limits/calls/usage"];

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_served_without_the_token_and_a_reload_replaces_it() {
    let redis = Redis::start();
    let (gateway, api) = gateway(&redis, LIMITS).await;
    let reads =
        ["/", "/screens/overview", "/api/refused", "/api/limits/calls/usage", "/api/limits", "/other"];
    let lines = reads.map(str::to_owned).into_iter().chain(CHANGES.map(|call| format!("POST /api/{call}")));
    for line in lines {
        let with_query = format!("{line}?token={TOKEN}");
        for headers in [
            &[][..],
            &["authorization: Bearer wrong"],
            &["authorization: Bearer "],
            &[&format!("cookie: token={TOKEN}")],
        ] {
            let reply = api.site.send(&with_query, headers, ()).await;
            assert!(reply.status == 401 && !reply.body.contains("calls"), "{line}: {reply:?}");
            assert!(reply.header("content-security-policy").starts_with("default-src 'none'"));
        }
    }
    let page = api.get("/").await;
    assert!(page.status == 200 && !page.header("content-security-policy").contains("unsafe"));

    let path = gateway.path("weir.toml");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(TOKEN, "another-token")).unwrap();
    gateway.logs("reloaded", 1).await;
    assert_eq!(api.get("/api/limits").await.status, 401);
    assert_eq!(
        Api { token: "another-token".to_owned(), ..api }.get("/api/limits").await.json()[0]["rate"],
        "5/d"
    );
    assert!(!gateway.process.output().contains(TOKEN));
}

#[tokio::test(flavor = "multi_thread")]
async fn another_site_and_a_read_only_console_change_nothing() {
    let redis = Redis::start();
    let (gateway, api) = gateway(&redis, LIMITS).await;
    let block = json!({ "key": "acme", "for": "1h" });
    for header in [
        "origin: https://example.com",
        "origin: null",
        "sec-fetch-site: cross-site",
        "sec-fetch-site: same-site",
    ] {
        assert_eq!(api.send("POST /api/block", &[header], block.to_string()).await.status, 403, "{header}");
    }
    let (_process, read_only) = Api::standalone(&gateway.folder, &["--read-only"]);
    for call in CHANGES {
        let body = match call {
            "limits/calls/usage" => json!({ "key": "acme", "units": 1, "id": "a" }),
            _ => json!({ "limit": "api", "key": "acme", "for": "1h", "rate": "0/day" }),
        };
        assert_eq!(read_only.post(&format!("/api/{call}"), body).await.status, 403, "{call}");
    }
    assert_eq!(read_only.get("/api/overrides").await.json(), json!({ "blocks": [], "overrides": [] }));
    assert_eq!(ask(&gateway, "acme", 1).await, 1);
    let own_origin = format!("origin: http://{}", api.site.address);
    assert_eq!(api.send("POST /api/block", &[&own_origin], block.to_string()).await.status, 200);
}

#[test]
fn a_console_without_a_token_is_refused() {
    let cases = [
        ("listen = '127.0.0.1:8090'", "`token` is missing"),
        ("listen = '127.0.0.1:8090'\ntoken = '${WEIR_UNSET:-}'", "it is empty"),
        ("listen = '127.0.0.1:8090'\ntoken = 'a hidden token'", "no spaces"),
        ("listen = '127.0.0.1:8080'\ntoken = 'a'", "the same as `listen`"),
        ("listen = '127.0.0.1:3000'\ntoken = 'a'", "leads back"),
        ("listen = '127.0.0.1:8090'\ntoken = 'a'\nreadonly = true", "read_only"),
    ];
    for (section, words) in cases {
        let text = format!("upstream = 'http://127.0.0.1:3000'\n[console]\n{section}{LIMITS}");
        let output = run_in(&folder_with(&[("weir.toml", &text)]), "check");
        output.says(1, &["weir.toml:", words]);
        assert!(!output.err.contains("hidden"));
    }
    run_in(&folder_with(&[("weir.toml", LIMITS)]), "console").says(1, &["add a [store]"]);
}
