//! `settle` by a header or a field of JSON.

use axum::{Router, body::Body};
use http::HeaderMap;
use http_body_util::BodyExt;
use weir_tests::web::serve;

use super::{RESERVED, Shop};

#[tokio::test(flavor = "multi_thread")]
async fn a_header_or_a_trailer_gives_the_cost() {
    let shop = Shop::selling("settle = 'header:X-Cost'").await;
    let cases = [(200, "12021", 12_021), (200, " 2.01 ", 3), (200, "0", 0), (500, "7", 7), (500, "none", 0)];
    for (number, (status, value, cost)) in cases.into_iter().enumerate() {
        shop.service.responds(status, &[("x-cost", value)], if number == 0 { "" } else { "hello" });
        shop.get(&number.to_string()).await;
        shop.bills(&number.to_string(), cost).await;
    }
    for (number, value) in (1..).zip(["-1", "NaN", "inf", "1e300", "12 tokens", ""]) {
        shop.service.responds(200, &[("x-cost", value)], "hello");
        shop.get("missing").await;
        shop.reports_missing(number).await;
    }
    shop.bills("missing", 6 * RESERVED).await;

    let with_trailer = async || {
        let trailers = HeaderMap::from_iter([("x-cost".parse().unwrap(), 42.into())]);
        (
            [("trailer", "x-cost")],
            Body::new(
                Body::from_stream(Body::from("hello").into_data_stream())
                    .with_trailers(async { Some(Ok(trailers)) }),
            ),
        )
    };
    let upstream = serve(Router::new().fallback(with_trailer)).await;
    shop.reload(
        &format!("upstream = 'http://{}'", shop.service.address),
        &format!("upstream = 'http://{upstream}'"),
    )
    .await;
    assert_eq!(shop.get("trailer").await.body, "hello");
    shop.bills("trailer", 42).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_field_gives_the_cost_in_a_body_in_lines_and_in_events() {
    let shop = Shop::selling("settle = 'json:usage.total'").await;
    let long = "é\\\"".repeat(100_000);
    let cases = [
        (r#"{"usage":{"total":12021}}"#.to_owned(), 12_021),
        ("\u{feff} {\"usage\": {\"a\": [{\"total\": 9}], \"total\": 1.5e1}, \"total\": 99}\n".to_owned(), 15),
        (format!(r#"{{"{long}":"{long}","x":{{"usage":{{"total":99}}}},"us\u0061ge":{{"total":0.2}}}}"#), 1),
        (r#"{"a":"\ud83d","a":[[[{"a":{"a":{"a":{"a":{"a":{"a":{"a":{"a":{"a":1}}}}}}}}}]]],"usage":{"total":4}}"#.to_owned(), 4),
        ("{\"usage\":{\"total\":5}}\n{\"usage\":{\"total\":8}}\n{\"usage\":null}\n".to_owned(), 8),
        (r#"[{"usage":{"total":5}},{"usage":{"total":6}}]"#.to_owned(), 6),
        ("data: {\"usage\":\r: note\rdata:{\"total\":7}}\r\rdata: [DONE]\r\rdata: {\"usage\":{\"total\":3}}\r\r".to_owned(), 7),
        ("data: {\"usage\":{\"total\":99},\n\ndata: ping\n\ndata: 12\n\nid: 1\ndata: {\"usage\":{\"total\":2}}".to_owned(), 2),
    ];
    for (number, (body, cost)) in cases.into_iter().enumerate() {
        shop.service.responds(200, &[], &body);
        for way in ["whole", "bytes"].into_iter().take(if body.len() < 1000 { 2 } else { 1 }) {
            let org = format!("{number}-{way}");
            assert!(shop.send(&org, "/", &[&format!("x-mock: {way}")], "").await.body == body, "{org}");
            shop.bills(&org, cost).await;
        }
    }
    shop.reports_missing(0).await;

    let without =
        [r#"{"usage":{"total":-1}}"#, r#"{"usage":{"total":"5"}}"#, r#"{"usage":{"total":5}"#, "{}", ""];
    for (number, body) in (1..).zip(without) {
        shop.service.responds(200, &[], body);
        shop.get("missing").await;
        shop.reports_missing(number).await;
    }
    shop.service.responds(404, &[], "{}");
    shop.get("missing").await;
    shop.bills("missing", 5 * RESERVED).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn count_statuses_wins_over_a_cost_that_the_response_gives() {
    let shop = Shop::selling("settle = 'header:x-cost'\ncount_statuses = '2xx'").await;
    for status in [500, 200] {
        shop.service.responds(status, &[("x-cost", "7")], "");
        shop.get("a").await;
    }
    shop.bills("a", 7).await;
}
