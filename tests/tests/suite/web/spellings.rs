//! Requests that a common server reads as one client have one budget, or get 400.

use axum::{Router, http::HeaderName};
use tower_weir::{ClientIp, Key, KeyBy, MissingKey, Mode, Route, Rules};
use weir_tests::{
    until,
    web::{call, call_from},
};

use super::{Bench, in_memory, rule};

fn header(name: &'static str) -> KeyBy {
    KeyBy::header(HeaderName::from_static(name))
}

/// A request from its target and then its headers, with ` | ` between them.
async fn status(app: &Router, request: &str) -> u16 {
    let parts = Vec::from_iter(request.split(" | "));
    call(app, parts[0], &parts[1..]).await.status
}

/// The `usual` spelling is stored as `key`, and uses up the budget. A request without a key would pass.
async fn holds(by: KeyBy, usual: &str, key: Key, same: &[&str], refused: &[&str]) {
    let (bench, rule) = (Bench::new(), rule("api", 1).key(by).missing_key(MissingKey::Skip));
    let route = Route::paths(["/{room}", "/{room}/{*rest}"]);
    let app = bench.app(Rules::builder().route(route, rule.clone()).build().unwrap());
    assert_eq!(status(&app, usual).await, 200);
    assert_eq!(bench.limiter.peek(rule.limit(), &key).await.unwrap().used(), 1, "{usual}");
    for (requests, expected) in [(same, 429), (refused, 400)] {
        for request in requests {
            assert_eq!(status(&app, request).await, expected, "{request}");
        }
    }
}

#[tokio::test]
async fn cookies() {
    let same = [
        "/a | cookie: s_id=a; s_id=x",
        "/a | cookie: s_id=x; s_id=a",
        "/a | cookie: s_id=x | cookie: s_id=a",
        "/a | cookie: s_id=; s_id=a; s_id=1; s_id=2; s_id=3",
        "/a | cookie: s_id=x; S_ID=a",
        "/a | cookie: s_id=x; %73_id=a",
        "/a | cookie: s_id=x; s.id=a",
        "/a | cookie: s_id = \"%61\"",
        "/a | cookie: s_id=\"\\141\"",
        "/a | cookie: s_id=x; b=1 s_id=a",
        "/a | cookie: s_id=a, b=1",
        "/a | cookie: s_id= a  Secure",
    ];
    let refused = ["/a | cookie: s_id=1; s_id=2; s_id=3; s_id=4; s_id=a"];
    holds(KeyBy::cookie("s_id"), "/a | cookie: b=1; s_id=a", Key::secret("a"), &same, &refused).await;
}

#[tokio::test]
async fn each_of_several_cookies_is_charged_or_none_is() {
    let (bench, by) = (Bench::new(), || KeyBy::tuple([KeyBy::cookie("sid"), KeyBy::global()]));
    let (enforced, shadow) = (rule("api", 2).key(by()), rule("trial", 9).key(by()).mode(Mode::Shadow));
    let app = bench.app(Rules::builder().rule(enforced.clone()).rule(shadow.clone()).build().unwrap());
    for (cookies, expected) in [("a; sid=b", 200), ("b; sid=a", 200), ("c; sid=a", 429)] {
        assert_eq!(status(&app, &format!("/ | cookie: sid={cookies}")).await, expected);
    }
    let used = async |rule: &tower_weir::Rule, value: &str| {
        bench
            .limiter
            .peek(rule.limit(), &Key::tuple([Key::secret(value), Key::global()]))
            .await
            .unwrap()
            .used()
    };
    assert_eq!(
        [used(&enforced, "a").await, used(&enforced, "b").await, used(&enforced, "c").await],
        [2, 2, 0]
    );
    until("the shadow rule has counted", async || used(&shadow, "a").await == 3).await;
    let denied = call(&app, "/", &["cookie: sid=a; sid=b"]).await;
    assert_eq!(
        (denied.json()["violated-policies"].to_string(), denied.header("ratelimit-policy")),
        (r#"["api"]"#.into(), "2;w=60")
    );
}

#[tokio::test]
async fn basic_credentials() {
    let with = |spellings: &[&str]| {
        Vec::from_iter(spellings.iter().map(|text| format!("/a | authorization: {text}")))
    };
    let same = with(&[
        "Basic YW5uOnB3MQ",
        "basic  YW5uOnB3MR==",
        "Basic YW5uOnB3MQ=====",
        "Basic YW5uOnB3*MQ==",
        "Basic YW5u-OnB3MQ==",
        "Basic YW5uOnB3MQB4",
    ]);
    let refused =
        with(&["Basic YW5uOnB3MQ==0", "Basic YW5uOnB3MQ==1", "Basic YW=5uOnB3MQ==", "Basic YW5uOnB3MQ eHl6"]);
    let [same, refused] = [&same, &refused].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
    let (usual, key) = ("/a | authorization: Basic YW5uOnB3MQ==", Key::secret("Basic YW5uOnB3MQ=="));
    holds(header("authorization"), usual, key, &same, &refused).await;
    // Some services take a bare key after the scheme.
    let (usual, key) = ("/a | authorization: Basic os_v2_app_1", Key::secret("Basic os_v2_app_1"));
    holds(header("authorization"), usual, key, &[], &[]).await;
}

#[tokio::test]
async fn bearer_tokens() {
    let same =
        ["/a | authorization: BEARER \teyJh.eyJz.c2lnMQ==", "/a | authorization: Bearer eyJh.eyJz.c2lnMR"];
    let refused = [
        "/a | authorization: Bearer eyJh.eyJz.c2lnMQ 1",
        "/a | authorization: Bearer eyJh.eyJz.c2lnMQ,1",
        "/a | authorization: Bearer \"eyJh.eyJz.c2lnMQ\"",
        "/a | authorization: Bearer eyJh.eyJz.c2l*nMQ",
    ];
    let usual = "/a | authorization: Bearer eyJh.eyJz.c2lnMQ";
    holds(KeyBy::bearer(), usual, Key::secret("eyJh.eyJz.c2lnMQ"), &same, &refused).await;
    holds(header("authorization"), usual, Key::secret("Bearer eyJh.eyJz.c2lnMQ"), &same, &refused).await;
    let (same, refused) = (["/a | authorization: token k"], ["/a | authorization: Token k,1"]);
    holds(header("authorization"), "/a | authorization: Token k", Key::secret("Token k"), &same, &refused)
        .await;
}

#[tokio::test]
async fn headers_and_hosts() {
    let (same, refused) =
        (["/a | X_Api_Key: k | x-api-key: k "], ["/a | x-api-key: junk | x_api_key: k", "/a | x.api.key: k"]);
    holds(header("x-api-key"), "/a | x-api-key: k", Key::secret("k"), &same, &refused).await;
    let (same, refused) =
        (["/a | host: A.example.:80", "http://a.example/a"], ["http://junk/a | host: a.example"]);
    holds(KeyBy::host(), "/a | host: a.example", Key::id("a.example"), &same, &refused).await;
}

#[tokio::test]
async fn query_parameters() {
    let same = [
        "/a?API_KEY=k",
        "/a?api.key=%6B",
        "/a?+api_key=k",
        "/a?api_key[]=k",
        "/a?api_key%00x=k",
        "/a?b=1;api_key=k",
        "/a?[api_key]=k",
        "/a?%5Dapi_key%5D%5D=k",
    ];
    let refused = [
        "/a?api_key=junk&Api_Key=k",
        "/a?api_key=k;b=1",
        "/a?api_key=junk&api_key[0]=k",
        "/a?api_key=x&[api_key]=k",
    ];
    let usual = "/a?api_key=k&api_key[name]=other&api_keys=other";
    holds(KeyBy::query("api_key"), usual, Key::secret("k"), &same, &refused).await;
}

#[tokio::test]
async fn path_parameters() {
    let same = ["/007", "/+7", "/%2B07/x", "/7;v=1", "/7/../junk/x", "/junk/../7", "/7.json"];
    holds(KeyBy::path_parameter("room"), "/7", Key::id(7), &same, &[]).await;
    let same = ["/7.0", "/7.", "/0_7", "/%207", "/7%0A", "/%C2%A07", "/70e-1", "/0x7", "/0B111"];
    holds(KeyBy::path_parameter("room"), "/7", Key::id(7), &same, &["/%D9%A7"]).await;
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let same = [format!("/urn:uuid:{uuid}"), format!("/%7B{}%7D", uuid.to_uppercase())];
    holds(KeyBy::path_secret("room"), &format!("/{uuid}"), Key::secret(uuid), &[&same[0], &same[1]], &[])
        .await;
}

#[tokio::test]
async fn another_spelling_can_bring_a_limit_and_never_lifts_one() {
    let route = || Route::any().when_header(HeaderName::from_static("x-plan"), "a").when_query("page", "*");
    let strict = in_memory(Rules::builder().route(route(), rule("api", 0)).build().unwrap());
    let loose =
        Rules::builder().rule(rule("default", 0)).route(route().replaces(["default"]), rule("api", 9));
    let loose = in_memory(loose.build().unwrap());
    assert_eq!(status(&loose, "/?page=1 | x-plan: a").await, 200);
    for request in ["/?PAGE=1 | x-plan: a", "/?page=1 | x_plan: a"] {
        assert_eq!([status(&strict, request).await, status(&loose, request).await], [429; 2], "{request}");
    }
}

#[tokio::test]
async fn an_ipv4_network_can_be_one_client() {
    let (bench, client_ip) = (Bench::new(), ClientIp::default().ipv4_prefix(24).unwrap());
    let app = bench.app(Rules::builder().client_ip(client_ip).rule(rule("api", 1)).build().unwrap());
    for (peer, status) in
        [("192.0.2.1", 200), ("192.0.2.200", 429), ("64:ff9b::c000:209", 429), ("192.0.3.1", 200)]
    {
        assert_eq!(call_from(&app, peer, "/", &[]).await.status, status, "{peer}");
    }
    assert!(bench.redis.keys().contains(&"rl:v1:{ip:192.0.2.0/24}:api:sw60000".to_owned()));
}

#[tokio::test]
async fn a_space_outside_ascii_gives_no_new_budget() {
    let cases = [
        (KeyBy::bearer(), "authorization", "Bearer k"),
        (header("authorization"), "authorization", "Key k"),
        (header("x-api-key"), "x-api-key", "k"),
        (KeyBy::header_id(HeaderName::from_static("x-user")), "x-user", "voilà"),
        (KeyBy::cookie("sid"), "cookie", "sid=k"),
    ];
    for (by, name, usual) in cases {
        let app = in_memory(rule("api", 1).key(by).missing_key(MissingKey::Skip));
        let status = async |value: &[u8]| {
            let request = axum::http::Request::get("/").header(name, value).body(axum::body::Body::empty());
            tower::ServiceExt::oneshot(app.clone(), request.unwrap()).await.unwrap().status()
        };
        assert_eq!([status(usual.as_bytes()).await, status(usual.as_bytes()).await], [200, 429]);
        for space in [&b"\xa0"[..], b"\x85", b"\xc2\xa0", b"\xe2\x80\x83"] {
            for value in [[usual.as_bytes(), space].concat(), [space, usual.as_bytes()].concat()] {
                assert_eq!(status(&value).await, 400, "{name}: {}", value.escape_ascii());
            }
        }
    }
}
