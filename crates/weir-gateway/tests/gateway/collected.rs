//! `replay` on logs as they are collected, and on the fields that could be taken for the client.

use serde_json::json;

use super::{
    limit,
    replay::{combined, replay},
};

type Collect<'a> = Box<dyn Fn(&str) -> String + 'a>;

fn caddy(logger: &str, client: &str, second: u32) -> String {
    let request = json!({ "remote_ip": client, "method": "GET", "uri": "/a?x=1: 2 | 3" });
    format!(
        "{}\n",
        json!({ "logger": logger, "ts": 1_760_097_300 + second, "request": request, "status": 200 })
    )
}

#[test]
fn the_report_is_that_of_the_bare_log() {
    let clients = ["203.0.113.1", "2001:db8:11:22:33::", "203.0.113.1", "203.0.113.2", "203.0.113.1"];
    let time = "2025-10-10T13:55:01.123456789Z";
    let docker = |text: &str| format!("{}\n", json!({ "log": text, "stream": "stdout", "time": time }));
    let prefixes = [
        "web-1  | ".to_owned(),
        "\u{1b}[36mweb_1    |\u{1b}[0m ".to_owned(),
        format!("web-1  | {time} "),
        format!("{time} "),
        format!("{time} stdout F "),
        "[pod/web-5d8/nginx] ".to_owned(),
        format!("[pod/web-5d8/nginx] {time} "),
        "Oct 10 13:55:01 web1 nginx: ".to_owned(),
        "<190>Okt  1 13:55:01.123456 web1 nginx[71]: ".to_owned(),
        "2025-10-10T13:55:01.123456+02:00 web1 docker/3f2a[71]: ".to_owned(),
        "Fri 2025-10-10 13:55:01 CEST web1 nginx.service[71]: ".to_owned(),
        "1760097301.123456 web1 nginx[71]: ".to_owned(),
        "Oct 10 13:55:01 web1 nginx[71]: web1 nginx: ".to_owned(),
        "__CURSOR=s=5f3a\n_PID=71\nMESSAGE=".to_owned(),
        format!("<190>1 {time} web1 nginx 71 - - "),
        "Oct 10 13:55:01 web1 docker-compose[71]: nginx.1     | ".to_owned(),
    ];
    let mut collectors: Vec<Collect<'_>> = vec![
        Box::new(|line| docker(line)),
        Box::new(|line| format!("{}\n", json!({ "MESSAGE": line.as_bytes() }))),
        Box::new(|line| format!("Oct 10 13:55:01 web1 nginx: {}#015\n", line.trim_end())),
        Box::new(|line| {
            format!("{time} stdout P {}\n{time} stderr F \n{time} stdout F {}", &line[..20], &line[20..])
        }),
        Box::new(|line| docker(&line[..20]) + &docker(&line[20..])),
        Box::new(|line| format!("{time} stdout P {}\n{time} stdout F {}", &line[..20], &line[20..])),
        Box::new(|line| format!("{}\n", json!({ "MESSAGE": line.trim_end(), "_PID": "71" }))),
        Box::new(|line| format!("-- Boot 5f3a --\r\nOct 10 13:55:01 web1 nginx: {}\r\n", line.trim_end())),
    ];
    collectors.extend(prefixes.map(|prefix| Box::new(move |line: &str| format!("{prefix}{line}")) as _));
    let formats: [fn(&str) -> String; 3] = [
        |client| combined(client, "55:01", "GET /a:", 200),
        |client| format!("shop.example {}", combined(client, "55:01", "GET /a", 200)),
        |client| caddy("http.log.access.log0", client, 1),
    ];
    for lines in formats.map(|format| clients.map(format)) {
        let bare = replay(&limit("1/min"), &lines.concat(), "");
        bare.says(0, &["5 requests", "2 denied, from 1 of 3 keys"]);
        for collect in &collectors {
            let log = lines.each_ref().map(|line| collect(line)).concat();
            let output = replay(&limit("1/min"), &log, "");
            assert_eq!(output.out, bare.out, "{log}{output:?}");
        }
    }
}

#[test]
fn a_request_counts_as_often_as_it_was_made() {
    let line = combined("203.0.113.1", "55:01", "GET /a", 200);
    let log = format!(
        "Oct 10 13:55:01 web1 nginx: {line}Oct 10 13:55:01 web1 nginx: message repeated 4 times: [ {}]",
        line.trim()
    );
    replay(&limit("1/min"), &log, "").says(0, &["5 requests", "0 lines skipped"]);
    let log = ["http.log.error.log0", "http.log.access.log0"].map(|logger| caddy(logger, "203.0.113.1", 0));
    replay(&limit("1/min"), &log.concat(), "").says(0, &["1 request from"]);
}

#[test]
fn the_client_is_the_one_that_would_be_found_live() {
    let chain = combined("198.51.100.9, 203.0.113.1, 192.0.2.1", "55:01", "GET /", 200);
    let upstream =
        format!("shop.example {} \"172.18.0.2:80\"", combined("192.0.2.1", "55:01", "GET /", 200).trim());
    let istio = json!({
        "start_time": "2025-10-10T11:55:36.250Z", "method": "GET", "path": "/", "user_agent": "curl/8",
        "downstream_remote_address": "192.0.2.1:0", "x_forwarded_for": "203.0.113.1",
    });
    for (log, trust, client) in [
        (&chain, "", "192.0.2.1"),
        (&chain, "trusted_proxies = '192.0.2.1'", "203.0.113.1"),
        (&chain, "trusted_hops = 2", "203.0.113.1"),
        (&upstream, "trusted_proxies = '192.0.2.1'", "192.0.2.1"),
        (&istio.to_string(), "trusted_proxies = '192.0.2.1'", "203.0.113.1"),
    ] {
        let rules = format!("{}when.headers.user-agent = 'curl/*'\n[client_ip]\n{trust}", limit("0/min"));
        replay(&rules, log, "").says(0, &[&format!("ip:{client}\n")]);
    }
}

#[test]
fn a_log_whose_clients_cannot_be_told_is_refused() {
    let log = |start: &str| {
        ["203.0.113.1", "203.0.113.2"]
            .map(|client| combined(&start.replace('C', client), "55:01", "GET /", 200))
            .concat()
    };
    let envoy = r#"[2025-10-10T11:55:36.310Z] "GET / HTTP/2" 204 - 154 0 226 100 "-" "curl" "id" "shop" "-""#;
    for (log, cause) in [
        (log("localhost"), "it is no address"),
        (log("web-5d8 nginx C"), "cannot be told"),
        (log("web-1 - C"), "cannot be told"),
        (log("-"), "cannot be told"),
        (log("C 10.0.0.5"), "two addresses"),
        (log("C, 192.0.2.1 10.0.0.5"), "two addresses"),
        (log("proxy-1 | C") + &log("app-1 | C"), "a second service"),
        (envoy.to_owned(), "cannot be told"),
    ] {
        replay(&limit("1/min"), &log, "").says(1, &[cause]);
    }
}

#[test]
fn a_line_that_is_huge_or_cut_short_is_skipped() {
    let line = combined("203.0.113.1", "55:01", "GET /", 200);
    let log = format!("{}{}\n{} \"curl\n{line}", line.repeat(10), "x".repeat(2 << 20), line.trim_end());
    let rules = format!("{}[client_ip]\ntrusted_proxies = '10.0.0.1'", limit("1/min"));
    replay(&rules, &log, "").says(0, &["11 requests", "2 lines skipped"]);
}
