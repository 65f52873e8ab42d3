use axum::{Router, routing::get};
use http::Response;
use sfv::{List, ListEntry, Parser};
use tower_weir::{Algorithm, FailurePolicy, HeaderStyle, Key, Limit, Quota, RateLimitLayer, Rule, Rules};
use weir_tests::{
    ms, patient, quota,
    web::{Reply, call},
};

use super::{Bench, echo, in_memory, rule};
use crate::{limiter::START, outages::without_redis};

fn styled(styles: &[HeaderStyle], rules: impl IntoIterator<Item = Rule>) -> Rules {
    rules
        .into_iter()
        .fold(Rules::builder().headers(styles.to_vec()), |set, rule| set.rule(rule))
        .build()
        .unwrap()
}

fn quota_headers(reply: &Reply) -> Vec<String> {
    let names = reply
        .headers
        .keys()
        .map(|name| name.as_str())
        .filter(|name| name.contains("ratelimit") || *name == "retry-after");
    let mut lines: Vec<String> = names.map(|name| format!("{name}: {}", reply.header(name))).collect();
    lines.sort();
    lines
}

/// The items of a structured list, as a parser that is not ours reads them.
fn parsed(reply: &Reply, name: &str) -> Vec<String> {
    let list: List = Parser::new(reply.header(name)).parse().unwrap();
    let describe = |entry| {
        let ListEntry::Item(item) = entry else { panic!("an inner list") };
        let number = |value: &sfv::BareItem| i64::from(value.as_integer().unwrap());
        let head = item
            .bare_item
            .as_string()
            .map_or_else(|| number(&item.bare_item).to_string(), |name| name.to_string());
        item.params.iter().fold(head, |text, (key, value)| format!("{text} {key}={}", number(value)))
    };
    list.into_iter().map(describe).collect()
}

#[tokio::test]
async fn each_style_is_as_documented() {
    let x = [
        "x-ratelimit-limit: 100",
        "x-ratelimit-remaining: 50",
        &format!("x-ratelimit-reset: {}", START / 1000 + 60),
    ];
    let draft_8 = [r#"ratelimit-policy: "api";q=100;w=60"#, r#"ratelimit: "api";r=50;t=30"#];
    let cases: [(&[HeaderStyle], &[&str]); 6] = [
        (
            &[HeaderStyle::Draft6],
            &[
                "ratelimit-limit: 100",
                "ratelimit-policy: 100;w=60",
                "ratelimit-remaining: 50",
                "ratelimit-reset: 30",
            ],
        ),
        (&[HeaderStyle::Draft8], &draft_8),
        (&[HeaderStyle::Draft12], &[draft_8[0], r#"ratelimit: "api";a=50;w=30;c=50"#]),
        (&[HeaderStyle::XRateLimit], &x),
        (&[HeaderStyle::XRateLimit, HeaderStyle::Draft8], &[&draft_8[..], &x].concat()),
        (&[HeaderStyle::None], &[]),
    ];
    for (styles, expected) in cases {
        let bench = Bench::new();
        bench.clock.advance(ms(30_200));
        let app = bench
            .app(styled(styles, [Rule::new("api", quota(Algorithm::FixedWindow, 100, 60_000)).cost(50)]));
        assert_eq!(quota_headers(&call(&app, "/", &[]).await), expected);
        call(&app, "/", &[]).await;
        assert_eq!(call(&app, "/", &[]).await.header("retry-after"), "30");
    }
    assert!(Rules::builder().headers([HeaderStyle::Draft6, HeaderStyle::Draft8]).build().is_err());
}

#[tokio::test]
async fn lists_name_every_limit_and_parse_whatever_the_name() {
    let odd = "a \"b\", c\\;d=1\r\né";
    let rules = || {
        [
            Rule::new(odd, quota(Algorithm::SlidingLog, 1, 1500)),
            Rule::new("day", quota(Algorithm::FixedWindow, 999_999_999_999, 86_400_000)),
        ]
    };
    let name = "a \"b\", c\\;d=1%0D%0A%C3%A9";
    for (style, left, wait) in [(HeaderStyle::Draft8, "r", "t"), (HeaderStyle::Draft12, "a", "w")] {
        let app = in_memory(styled(&[style], rules()));
        for reply in [call(&app, "/", &[]).await, call(&app, "/", &[]).await] {
            assert_eq!(
                parsed(&reply, "ratelimit"),
                [format!("{name} {left}=0 {wait}=2"), format!("day {left}=999999999998 {wait}=86400")]
            );
            assert_eq!(
                parsed(&reply, "ratelimit-policy"),
                [format!("{name} q=1 w=2"), "day q=999999999999 w=86400".into()]
            );
        }
        assert_eq!(call(&app, "/", &[]).await.json()["violated-policies"][0], odd);
    }
    let reply = call(&in_memory(styled(&[HeaderStyle::Draft6], rules())), "/", &[]).await;
    assert_eq!(parsed(&reply, "ratelimit-policy"), ["1 w=2", "999999999999 w=86400"]);
    assert_eq!(reply.header("ratelimit-limit"), "1");
}

#[tokio::test]
async fn a_client_that_waits_as_told_is_admitted() {
    let bench = Bench::new();
    let app = bench.app(Rule::new("api", quota(Algorithm::TokenBucket, 10, 1700)).cost(10));
    call(&app, "/", &[]).await;
    let denied = call(&app, "/", &[]).await;
    assert_eq!([denied.header("retry-after"), denied.header("ratelimit-reset")], ["2", "2"]);
    assert_eq!(denied.json()["retry_after_ms"], 1700);
    bench.clock.advance(ms(2000));
    assert_eq!(call(&app, "/", &[]).await.status, 200);
}

#[tokio::test]
async fn what_can_never_fit_has_no_retry_after() {
    let denied = call(&in_memory(rule("api", 5).cost_fn(|_| 6)), "/", &[]).await;
    assert_eq!((denied.status, denied.header("retry-after")), (429, ""));
    assert!(denied.json()["retry_after_ms"].is_null());
}

#[tokio::test]
async fn stacked_layers_describe_the_limit_that_denied_or_else_the_tightest() {
    let bench = Bench::new();
    let single = |reply: Reply| {
        (
            reply.status,
            reply.header("ratelimit-limit").to_owned(),
            reply.header("ratelimit-remaining").to_owned(),
        )
    };
    let app = bench.app(rule("inner", 1)).layer(bench.layer(rule("outer", 101)));
    assert_eq!(call(&app, "/", &[]).await.header("ratelimit-policy"), "101;w=60, 1;w=60");
    assert_eq!(single(call(&app, "/", &[]).await), (429, "1".into(), "0".into()));

    let app = bench.app(rule("costly", 9).cost(5)).layer(bench.layer(rule("tight", 2)));
    assert_eq!(single(call(&app, "/", &[]).await), (200, "2".into(), "1".into()));
    assert_eq!(single(call(&app, "/", &[]).await), (429, "9".into(), "4".into()));
}

#[tokio::test]
async fn failing_open_sends_no_quota_headers_and_failing_closed_is_503() {
    let app = |policy| {
        echo().layer(RateLimitLayer::new(without_redis(patient().on_failure(policy)), rule("api", 1)))
    };
    let open = call(&app(FailurePolicy::Open), "/", &[]).await;
    assert_eq!((open.status, quota_headers(&open)), (200, vec![]));
    let closed = call(&app(FailurePolicy::Closed), "/", &[]).await;
    assert_eq!((closed.status, quota_headers(&closed)), (503, vec!["retry-after: 1".to_owned()]));
    assert!(closed.json()["status"] == 503 && !closed.body.contains("127.0.0.1"));
}

#[tokio::test]
async fn a_handlers_denial_is_rendered_as_the_layers_own() {
    let bench = Bench::new();
    let limiter = bench.limiter.clone();
    let handler = async move || {
        let checked = limiter.check(&Limit::new("handler", Quota::per_minute(1)), &Key::global()).await;
        ([("x-kept", "yes")], checked.map(|_| "hello"))
    };
    let bare = Router::new().route("/", get(handler));
    call(&bare, "/", &[]).await;
    let plain = call(&bare, "/", &[]).await;
    assert_eq!(
        (plain.status, plain.header("retry-after"), plain.header("ratelimit-remaining")),
        (429, "60", "0")
    );

    let custom = bench.layer(styled(&[HeaderStyle::Draft8], [rule("layer", 1)])).on_denied(|denied| {
        let name = denied.violated().next().unwrap().limit().name().to_owned();
        Response::builder().status(420).body(name).unwrap()
    });
    let site = weir_tests::web::Site::new(weir_tests::web::serve(bare.layer(custom)).await);
    let (inner, outer) = (site.get("/").await, site.get("/").await);
    assert_eq!(
        (inner.status, &*inner.body, inner.header("x-kept"), inner.header("content-type")),
        (420, "handler", "yes", "")
    );
    let expected = [
        r#"ratelimit-policy: "layer";q=1;w=60, "handler";q=1;w=60"#,
        r#"ratelimit: "layer";r=0;t=60, "handler";r=0;t=60"#,
        "retry-after: 60",
    ];
    assert_eq!(quota_headers(&inner), expected);
    assert_eq!((outer.status, &*outer.body, outer.header("retry-after")), (420, "layer", "60"));
}

/// One rule is selected by a shortcut, and so are its headers if the response has none like them.
#[tokio::test]
async fn the_short_ways_for_one_rule_agree_with_the_general_ones() {
    for algorithm in weir_tests::ALGORITHMS {
        let api = Rule::new("api", quota(algorithm, 3, 3));
        let short = in_memory(api.clone());
        let rules = styled(&[HeaderStyle::Draft6], [api, Rule::new("beside", Quota::unlimited())]);
        let layer = RateLimitLayer::new(patient().clock(crate::limiter::clock()).in_memory(), rules);
        let general = Router::new().fallback(async || [("ratelimit-other", "1")]).layer(layer);
        for _ in 0..5 {
            let (one, mut other) = (call(&short, "/", &[]).await, call(&general, "/", &[]).await);
            other.headers.remove("ratelimit-other");
            assert_eq!((one.status, one.headers, one.body), (other.status, other.headers, other.body));
        }
    }
}

/// The default style has a fast path for denials, and a second style turns that off.
#[tokio::test]
async fn a_denial_is_the_same_with_and_without_a_second_style() {
    let rates = ["2/min", "2/100ms", "2/h burst 1", "1/month overage 1", "0/min", "20000/400h burst 1"];
    for rate in rates {
        let mut denials = Vec::new();
        for styles in [&[HeaderStyle::Draft6][..], &[HeaderStyle::Draft6, HeaderStyle::XRateLimit]] {
            let limiter = tower_weir::Limiter::builder().clock(crate::limiter::clock()).in_memory();
            let rules = styled(styles, [Rule::new("api", rate.parse().unwrap())]);
            let app = echo().layer(RateLimitLayer::new(limiter, rules));
            call(&app, "/", &[]).await;
            call(&app, "/", &[]).await;
            let mut denial = call(&app, "/", &[]).await;
            assert_eq!(denial.status, 429, "{rate}");
            for name in ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"] {
                denial.headers.remove(name);
            }
            denials.push((denial.headers, denial.body));
        }
        assert_eq!(denials[0], denials[1], "{rate}");
    }
}
