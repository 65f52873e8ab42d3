//! Rules that choose by host, header, query and client, and the keys that go with them.

use http::header::USER_AGENT;
use tower_weir::{KeyBy, Level, Route, Rules, config::Config};
use weir_tests::{
    diagnostics,
    web::{call, call_from, request},
};

use super::{budget, in_memory, rule, statuses};

fn from_file(text: &str) -> axum::Router {
    in_memory(Config::parse(text).unwrap().rules())
}

fn limit(rate: &str, rest: &str) -> String {
    format!("[[limit]]\nname = '{rate}'\nrate = '{rate}'\n{rest}\n")
}

#[tokio::test]
async fn hosts_match_without_letter_case_port_or_final_dot() {
    let route = Route::any().hosts(["API.example.com", "*.example.org"]);
    let in_code = in_memory(Rules::builder().route(route, rule("none", 0)).build().unwrap());
    for app in [in_code, from_file(&limit("0/min", "hosts = ['API.example.com', '*.example.org']"))] {
        for host in [
            "api.example.com",
            "Api.Example.COM.:8443",
            "a.b.example.org",
            "api.example.com:80:80",
            "api.example.com:]",
        ] {
            assert_eq!(call(&app, "/", &[&format!("host: {host}")]).await.status, 429, "{host}");
        }
        for host in ["example.com", "example.org", "badexample.org", "api.example.com.evil.example"] {
            assert_eq!(call(&app, "/", &[&format!("host: {host}")]).await.status, 200, "{host}");
        }
        assert_eq!(call(&app, "http://api.example.com/", &["host: other.example"]).await.status, 429);
    }
}

#[tokio::test]
async fn all_conditions_must_hold() {
    let route =
        Route::any().when_header(USER_AGENT, "*bot*").when_query("page", "*").when_ips(["10.0.0.0/8"]);
    let in_code = in_memory(Rules::builder().route(route, rule("none", 0)).build().unwrap());
    let when =
        "when = { headers = { 'User-Agent' = '*bot*' }, query = { page = '*' }, ips = ['10.0.0.0/8'] }";
    for app in [in_code, from_file(&limit("0/min", when))] {
        for (client, target, agent, status) in [
            ("10.1.1.1", "/?page=2", "GoogleBot/2", 429),
            ("10.1.1.1", "/?a&p%61ge=", "bot", 429),
            ("192.0.2.1", "/?page=2", "bot", 200),
            ("10.1.1.1", "/?pages=2", "bot", 200),
            ("10.1.1.1", "/?page=2", "curl", 200),
        ] {
            let reply = call_from(&app, client, target, &[&format!("user-agent: {agent}")]).await;
            assert_eq!(reply.status, status, "{client} {target} {agent}");
        }
    }
}

#[tokio::test]
async fn a_replacement_needs_every_value_of_a_repeated_header_to_match_and_gets_a_warning() {
    let text = limit("1/min", "") + &limit("5/min", "when.headers.x-plan = 'pro'\nreplaces = '1/min'");
    assert_eq!(budget(&from_file(&text), "/", &["x-plan: pro"]).await, 5);
    assert_eq!(budget(&from_file(&text), "/", &["x-plan: pro", "x-plan: free"]).await, 1);
    assert!(
        diagnostics(&Config::parse(&text).unwrap(), Level::Warning)
            .iter()
            .any(|warning| warning.contains("any client can send"))
    );
    assert_eq!(
        Config::parse(&text.replace("replaces", "when.ips = '10.0.0.0/8'\nreplaces"))
            .unwrap()
            .diagnostics()
            .len(),
        0
    );
}

#[tokio::test]
async fn hosts_and_ids_are_readable_keys() {
    let bench = super::Bench::new();
    let app = bench.app(Config::parse(&limit("1/min", "key = ['host', 'id:x-tenant']")).unwrap().rules());
    for (host, tenant, status) in
        [("a.example", "acme", 200), ("A.example.:80", "acme", 429), ("a.example", "b", 200)]
    {
        assert_eq!(
            call(&app, "/", &[&format!("host: {host}"), &format!("x-tenant: {tenant}")]).await.status,
            status
        );
    }
    assert!(
        bench.redis.keys().iter().any(|key| key.contains("{(id:a.example,id:acme)}")),
        "{:?}",
        bench.redis.keys()
    );
    assert_eq!(call(&app, "/", &["host: a", "x-tenant: a", "x-tenant: b"]).await.status, 400);
}

#[tokio::test]
async fn a_path_parameter_is_one_key_however_it_is_spelled() {
    let keyed = rule("rooms", 1).key(KeyBy::path_parameter("room"));
    let in_code = in_memory(Rules::builder().route("/rooms/{room}/messages", keyed).build().unwrap());
    for app in [in_code, from_file(&limit("1/min", "paths = '/rooms/{room}/messages'\nkey = 'path:room'"))] {
        let paths = [
            "/rooms/ab/messages",
            "/rooms/%61B/messages",
            "//rooms/x/../ab;v=1/messages/",
            "/rooms/c/messages",
        ];
        assert_eq!(statuses(&app, &paths, &[]).await, [200, 429, 429, 200]);
    }
}

#[tokio::test]
async fn statuses_are_counted_by_class_with_exceptions() {
    for (status, expected) in [(200, 2), (302, 2), (304, 50), (404, 2), (500, 50)] {
        let in_code = rule("some", 2).count_statuses_if(|status| status != 304 && !status.is_server_error());
        for app in
            [in_memory(in_code), from_file(&limit("2/min", "count_statuses = ['2xx', '3XX', '!304', 404]"))]
        {
            assert_eq!(budget(&app, "/", &[&format!("x-status: {status}")]).await, expected, "{status}");
        }
    }
}

#[tokio::test]
async fn an_extension_exempts_only_a_plain_read_and_never_from_a_limit_with_paths() {
    let text = limit("0/min", "")
        + &limit("0/h", "paths = '/api/{*rest}'")
        + "[exempt]\nextensions = ['css', '.PNG']";
    let app = from_file(&text);
    assert_eq!(statuses(&app, &["/a.css", "HEAD /b/c.Png?v=1"], &[]).await, [200, 200]);
    for line in
        ["POST /a.css", "/a?b.css", "/a;.css", "/a.css/../b", "/api/a.css", "/a.css?_method=PUT", "/acss"]
    {
        assert_eq!(call(&app, line, &[]).await.status, 429, "{line}");
    }
}

#[tokio::test]
async fn a_listed_origin_can_read_a_denial_in_the_files_own_words() {
    let response = "[response]\ncors_origins = 'https://App.example.com/'\ncontent_type = 'text/html'\nbody = '<p>{retry_after} s</p>'";
    let (app, ours) = (from_file(&(limit("1/min", "") + response)), ["origin: https://app.example.com"]);
    let admitted = call(&app, "/", &ours).await;
    assert!(admitted.header("access-control-expose-headers").contains("ratelimit-remaining"));
    assert_eq!(admitted.header("access-control-allow-origin"), "");

    let denied = call(&app, "/", &ours).await;
    assert_eq!(
        (denied.status, &*denied.body, denied.header("content-type")),
        (429, "<p>60 s</p>", "text/html")
    );
    assert_eq!(
        (denied.header("access-control-allow-origin"), denied.header("vary")),
        ("https://app.example.com", "origin")
    );
    assert!(denied.header("access-control-expose-headers").contains("retry-after"));
    assert_eq!(
        call(&app, "/", &["origin: https://evil.example"]).await.header("access-control-allow-origin"),
        ""
    );

    let open = in_memory(Rules::builder().rule(rule("none", 0)).cors_origins(["*"]).build().unwrap());
    let denied = call(&open, "/", &ours).await;
    assert_eq!(
        (denied.header("access-control-allow-origin"), denied.header("access-control-allow-credentials")),
        ("*", "")
    );
}

#[test]
fn explain_names_the_conditions() {
    let text = limit("1/min", "hosts = '*.example.com'\nwhen.headers.user-agent = '*bot*'")
        + "[exempt]\nextensions = 'css'";
    let rules = Config::parse(&text).unwrap().rules();
    let explain =
        |line: &str, headers: &[&str]| rules.explain_request(&request(line, headers).into_parts().0);
    assert!(
        explain("http://a.example.com/", &[])
            .contains("does not apply: it needs the header user-agent = \"*bot*\"\n")
    );
    assert!(
        explain("http://a.example.com/", &["user-agent: bot"])
            .contains("applies: it covers every path, with the host *.example.com")
    );
    assert!(explain("http://a.example.com/a.css", &["user-agent: bot"]).contains("the extension is exempt"));
}

#[test]
fn mistakes_name_their_line_and_the_fix() {
    for (rest, words) in [
        ("hosts = 'https://a.example'", "write a name alone"),
        ("hosts = []", "is empty"),
        ("when = { header = { a = 'b' } }", "did you mean \"headers\""),
        ("when.ips = '10.0.0.0/33'", "10.0.0.0/33"),
        ("key = 'path:room'", "each with {room}"),
        ("count_statuses = ['2x']", "a class such as"),
        ("count_statuses = ['!200', 200]", "leaves no status"),
        ("[response]\ncors_origins = 'a.example'", "a scheme and a host"),
        ("[response]\ncontent_type = 'text/html'", "the type of `body`"),
        ("[exempt]\nextensions = 'a/b'", "letters and digits"),
    ] {
        let (error, line) =
            (Config::parse(&limit("1/min", rest)).unwrap_err().to_string(), 3 + rest.lines().count());
        assert!(error.contains(words) && error.contains(&format!(":{line}: ")), "{rest}: {error}");
    }
}
