use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use super::{Output, folder_with, limit, run_in, weir};

const CLIENT: &str = "192.0.2.1";

pub(super) fn replay(rules: &str, log: &str, flags: &str) -> Output {
    run_in(&folder_with(&[("weir.toml", rules), ("log", log)]), format!("replay log {flags}").trim())
}

/// A line in the combined format, at this minute and second.
pub(super) fn combined(client: &str, time: &str, request: &str, status: u16) -> String {
    format!("{client} - - [10/Oct/2025:13:{time} +0000] \"{request} HTTP/1.1\" {status} 5 \"-\" \"curl/8\"\n")
}

fn at(times: &[&str]) -> String {
    times.iter().map(|time| combined(CLIENT, time, "GET /", 200)).collect()
}

#[track_caller]
fn denied(rules: &str, log: &str) -> Value {
    replay(rules, log, "--json").json()["limits"][0]["denied"].take()
}

#[test]
fn the_report_has_each_limits_denials_and_peaks() {
    let log = at(&["00:00", "00:10", "00:20", "00:59", "01:00", "05:00"])
        + &combined("2001:db8::1", "00:05", "GET /", 200);
    let rules = limit("2/min") + "mode = 'shadow'\n[store]\nurl = 'redis://127.0.0.1:1'";
    let api = json!({ "name": "api", "keys": 2, "denied": 2, "denied_keys": 1, "peak": { "p50": 1, "p99": 4, "max": 4 } });
    assert_eq!(
        replay(&rules, &log, "--json").json(),
        json!({ "requests": 7, "skipped": 0, "limits": [api] })
    );
    replay(&rules, &log, "")
        .says(0, &["7 requests from 2025-10-10 13:00:00 UTC", "2 would have been denied", "ip:192.0.2.1"]);
}

#[test]
fn every_format_gives_the_same_request() {
    let caddy = |ts: &str| {
        format!(
            r#"{{"ts":{ts},"request":{{"remote_ip":"10.0.0.1","client_ip":"{CLIENT}","method":"POST","uri":"/a?b"}},"status":0}}"#
        )
    };
    let lines = [
        r#"192.0.2.1 - - [10/Oct/2025:13:55:36 +0200] "POST /a?b HTTP/1.0" 200 -"#.to_owned(),
        r#"192.0.2.1 - Ann Lee [10/Oct/2025:04:55:36 -0700] "POST /a?\x22 HTTP/1.1" 200 5 "-" "a \"b\"""#.to_owned(),
        r#"shop.example:443 192.0.2.1 - - [10/Oct/2025:11:55:36 +0000] "POST /a HTTP/2.0" 200 5 "-" "-""#.to_owned(),
        r#"2025-10-10T11:55:36.1Z stdout F 192.0.2.1 - - [10/Oct/2025:11:55:36 +0000] "POST /a HTTP/1.1" 200 5 "-" "-" 81 0.002 [a-80] []"#.to_owned(),
        caddy("1760097336.25"),
        caddy("1760097336250"),
        caddy("1760097336250000000"),
        caddy(r#""2025-10-10T13:55:36.25+02:00""#),
        r#"{"StartUTC":"2025-10-10T11:55:36.25Z","ClientHost":"10.9.9.9, 192.0.2.1","RequestMethod":"POST","RequestPath":"/a","request_A\u0026b":"","DownstreamStatus":200}"#.to_owned(),
        r#"{"start_time":"2025-10-10T11:55:36.250Z","downstream_remote_address":"192.0.2.1:5000","method":"POST","x-envoy-origin-path":"/a",":authority":null,"response_code":200}"#.to_owned(),
r#"[2025-10-10T11:55:36.310Z] "POST /a HTTP/2" 204 - 154 0 226 100 "192.0.2.1" "a "b" "c" "id" "shop" "tcp://10.0.2.1:80""#.to_owned(),
r#"[2025-10-10T11:55:36.310Z] "POST /a HTTP/1.1" 200 - via_upstream - "-" 0 135 4 4 "-" "curl" "id" "shop" "10.0.2.1:80" inbound|80|| 127.0.0.6:4 10.0.2.1:80 192.0.2.1:5000 - default"#.to_owned(),
r#"{"time_local":"10/Oct/2025:11:55:36 +0000","time_iso8601":"2025-10-10T11:55:36+00:00","remote_addr":"192.0.2.1","request":"POST /a?b HTTP/1.1","status":"200"}"#.to_owned(),
r#"{"msec":"1760097336.250","remote_addr":"192.0.2.1","request_method":"POST","uri":"/rewritten","request_uri":"/a","status":200}"#.to_owned(),
r#"{"time_local":"2025-10-10T11:55:36+00:00","client_ip":"10.6.6.6","remote_addr":"192.0.2.1","request":"POST /a HTTP/1.1"}"#.to_owned(),
    ];
    let rules = limit("0/min") + "paths = '/a'\nmethods = 'POST'";
    for line in lines {
        replay(&rules, &line, "")
            .says(0, &["1 request from 2025-10-10 11:55:36 UTC", "1 would have", "ip:192.0.2.1"]);
    }
}

#[test]
fn files_are_merged_in_order_of_time_however_they_are_saved() {
    let (early, late) = (at(&["02:00", "00:00", "04:00"]), at(&["01:00", "03:00", "03:30"]));
    let folder = folder_with(&[
        ("weir.toml", &limit("1/min")),
        ("windows", &format!("\u{feff}{}", late.replace('\n', "\r\n\r\n"))),
    ]);
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(early.as_bytes()).unwrap();
    let packed = packed.finish().unwrap();
    fs::write(folder.path().join("packed"), &packed).unwrap();
    fs::write(folder.path().join("cut"), &packed[..packed.len() - 20]).unwrap();

    let expected = ["6 requests", "1 would have been denied, 0 lines skipped"];
    run_in(&folder, "replay windows packed").says(0, &expected);
    let input = || fs::File::open(folder.path().join("packed")).unwrap();
    let piped = |arguments: &[&str]| Output::of(weir().current_dir(&folder).args(arguments).stdin(input()));
    piped(&["replay", "weir.toml", "-", "windows"]).says(0, &expected);
    piped(&["replay", "weir.toml"]).says(0, &["3 requests"]);
    run_in(&folder, "replay cut").says(1, &["is the file whole?"]);
    run_in(&folder, "replay absent").says(1, &["cannot read absent"]);
}

#[test]
fn lines_that_are_no_requests_are_counted_and_the_first_is_named_and_not_quoted() {
    let junk = "192.0.2.1 - - [10/Oct/2025:13:00:00 +0000] \"\\x16\\x03\\x01\" 400 0\n\
                192.0.2.1 - - [10/Oct/2025:13:00:00 +0000] \"-\" 408 0\n";
    let log = format!(
        "{}\u{1b}[2J GET /?api_key=s3cret\n{junk}{}",
        at(&["00:00"]),
        combined(CLIENT, "00:01", "OPTIONS *", 200)
    );
    let output = replay(&limit("5/min"), &log, "");
    output.says(0, &["2 requests", "3 lines skipped", "the first is log:2\n"]);
    assert!(!output.out.contains(['\u{1b}', '?']));
    assert!(!replay(&limit("5/min"), "GET /?api_key=s3cret", "").err.contains("s3cret"));
    assert_eq!(replay(&limit("5/min"), &log, "--json").json()["skipped"], 3);
}

#[test]
fn a_file_in_another_format_is_refused_by_name() {
    let balancer = "https 2025-10-10T11:55:36.186641Z app/a/1 192.0.2.1:2817 10.0.0.1:80 0.0 0.0 0.0 200 200";
    let long = "x".repeat(2 << 20);
    let cases = [
        ("#Version: 1.0\n", "CloudFront"),
        (balancer, "AWS load balancer"),
        ("a,b\n", "no format"),
        (&long, "over 1 MiB"),
    ];
    for (log, words) in cases {
        replay(&limit("1/s"), log, "").says(1, &["log:1", words]);
    }
    replay(&limit("1/s"), &at(&["00:00", "00:01"]).replace('\n', "\r"), "").says(1, &["CR alone"]);
    replay(&limit("1/s"), "", "").says(0, &["the log has no requests"]);
    replay(&limit("1/s"), &at(&["00:00"]).replace("GET / HTTP/1.1", "-"), "").says(0, &["1 line skipped"]);
}

#[test]
fn what_the_log_lacks_is_said() {
    let log = at(&["00:00"]);
    replay(&(limit("5/min") + "key = 'header:x-api-key'"), &log, "--json")
        .says(0, &["needs the header x-api-key"]);
    replay(&(limit("5/min") + "hosts = 'a.example'"), &log, "").says(0, &["needs the header host"]);
    replay(&limit("5/s"), &log, "").says(0, &["whole seconds"]);
    replay(&limit("5 concurrent"), &log, "").says(0, &["requests in flight"]);
    replay(&(limit("5/min") + "key = 'query:k'\nmissing_key = 'reject'"), &log, "")
        .says(0, &["would get 400"]);
    replay("", &log, "").says(0, &["no [[limit]]"]);
    assert!(!replay(&limit("5/min"), &log, "").out.contains("note:"));
}

#[test]
fn headers_and_statuses_in_the_log_are_used() {
    let forwarded = |client: &str| format!("{} \"{client}\"\n", at(&["00:00"]).trim_end());
    let log = ["203.0.113.1", "203.0.113.2", "203.0.113.2"].map(forwarded).concat();
    assert_eq!(denied(&limit("1/min"), &log), 2);
    assert_eq!(denied(&format!("{}[client_ip]\ntrusted_proxies = '{CLIENT}'", limit("1/min")), &log), 1);
    assert_eq!(denied(&(limit("0/min") + "when.headers.user-agent = 'CURL/*'"), &log), 3);

    let logins = [200, 200, 401, 401, 200].map(|status| combined(CLIENT, "00:00", "POST /login", status));
    assert_eq!(denied(&(limit("2/min") + "count_statuses = [401]"), &logins.concat()), 1);

    let caddy = |(client, token): (u8, &str)| {
        let request = json!({ "remote_ip": format!("192.0.2.{client}"), "method": "GET", "uri": "/", "headers": { "Authorization": [token] } });
        format!("{}\n", json!({ "ts": 1760097336.5, "request": request, "status": 200 }))
    };
    let rules = limit("1/min") + "key = 'header:authorization'";
    assert_eq!(denied(&rules, &[(1, "Bearer a"), (2, "Bearer a")].map(caddy).concat()), 1);
    assert_eq!(denied(&rules, &[(1, "REDACTED"), (2, "REDACTED")].map(caddy).concat()), 0);
}

#[test]
fn the_page_stands_alone_and_keeps_text_as_text() {
    let script = "<script>alert(1)</script>";
    let rules = format!("[[limit]]\nname = '{script}'\nrate = '1/min'\nkey = 'id:user-agent'");
    let log = at(&["00:00", "00:01"]).replace("curl/8", script);
    let folder = folder_with(&[("weir.toml", &rules), ("log", &log)]);
    run_in(&folder, "replay log --html out.html").says(0, &["1 would have been denied"]);
    let page = fs::read_to_string(folder.path().join("out.html")).unwrap();
    assert!(
        page.matches("<svg").count() == 2
            && page.contains("<td>id:%3Cscript")
            && page.contains("&lt;script&gt;")
    );
    assert!(["<script", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)), "{page}");

    run_in(&folder, "replay log --html log").says(1, &["is being read"]);
    assert_eq!(fs::read_to_string(folder.path().join("log")).unwrap(), log);
}

#[test]
fn one_line_from_the_future_does_not_hold_back_its_file() {
    let line = |client: &str, minute: u64| {
        let request = json!({ "remote_ip": client, "method": "GET", "uri": "/" });
        format!("{}\n", json!({ "ts": 1_760_000_000 + 60 * minute, "request": request }))
    };
    let log = |client: &str| (0..40_000).map(|minute| line(client, minute)).collect::<String>();
    let (one, other) = (line(CLIENT, 900_000) + &log(CLIENT), log("192.0.2.2"));
    let folder = folder_with(&[("weir.toml", &limit("2/min")), ("one", &one), ("other", &other)]);
    run_in(&folder, "replay one other").says(0, &["80001 requests", ": 0 would have been denied"]);
}
