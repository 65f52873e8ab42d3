use tower_weir::config::Config;

use crate::limiter::says;

const LIMIT: &str = "[[limit]]\nname = 'api'\nrate = '1/s'\n";

#[test]
fn a_mistake_in_a_limit_gets_its_line_cause_and_fix() {
    let cases = [
        ("algoritm = 'token-bucket'", 4, "did you mean \"algorithm\""),
        ("algorithm = 'gcra'", 4, "\"token-bucket\""),
        ("algorithm = 'leaky-bucket'", 4, "burst = 10"),
        ("burst = 5", 4, "use token-bucket"),
        ("paths = [\n'/a',\n'/users/:id']", 6, "{id}"),
        ("paths = []", 1, "leave the list out"),
        ("methods = ['PSOT']", 4, "did you mean \"POST\""),
        ("methods = 'GET, POST'", 4, "unknown method"),
        ("methods = '*'", 4, "unknown method"),
        ("replaces = ['apj']", 4, "did you mean \"api\""),
        ("replaces = 'api'", 4, "replaces itself"),
        ("key = 'header'", 4, "header:NAME"),
        ("key = 'header:a b'", 4, "x-api-key"),
        ("key = 'user'", 4, "\"bearer\""),
        ("cost = -1", 4, "whole number"),
        ("cost = 1.5", 4, "whole number"),
        ("count_statuses = [4011]", 4, "100 to 599"),
        ("block_for = '1 month'", 4, "\"30d\""),
        ("block_for = 900", 4, "text in quotes"),
        ("block_for = '900'", 4, "a unit"),
        ("block_for = '1h'\nlease = true", 5, "block_for"),
        ("overrides = { office = '5/s' }", 4, "203.0.113.7"),
        ("overrides = { '2001:db8::1' = '5/s', '2001:db8::2' = '6/s' }", 4, "same key"),
        ("mode = '${WEIR_UNSET}'", 4, "WEIR_UNSET is not set"),
        ("mode = '${oops'", 4, "${NAME}"),
        ("listen = ':80'", 4, "top of the file"),
        ("[[limit]]\nrate = '1/s'\nname = 'api'", 6, "two limits are named \"api\""),
        ("[[limit]]\nname = 'b'", 4, "`rate` is missing"),
        ("[[limit]]\nname = 'b'\nrate = '5/3 months'", 6, "\"90d\""),
        ("calendar = { zone = 'UTC' }", 4, "one day, week, month, quarter or year"),
        ("slot_timeout = '5s'", 4, "3 concurrent"),
        ("algorithm = 'concurrent'", 4, "\"1 concurrent\""),
        (
            "[[limit]]\nname = 'b'\nrate = '5/month'\n[limit.calendar]\nzone = 'Europe/Berlni'",
            8,
            "did you mean \"Europe/Berlin\"",
        ),
        ("[[limit]]\nname = 'b'\nrate = '5/month'\ncalendar = { zone = 'new york' }", 7, "America/New_York"),
        ("[[limit]]\nname = 'b'\nrate = '5/month'\ncalendar = { zone = '+02:00' }", 7, "IANA"),
        ("[[limit]]\nname = 'b'\nrate = '5/month'\ncalendar = { starts = 32 }", 7, "1 to 31"),
        (
            "[[limit]]\nname = 'b'\nrate = '5/week'\ncalendar = { starts = 'mondey' }",
            7,
            "did you mean \"monday\"",
        ),
        (
            "[[limit]]\nname = 'b'\nrate = '5/day'\ncalendar = { starts = 2 }",
            7,
            "only a week, a month or a quarter",
        ),
        ("[[limit]]\nname = 'b'\nrate = '5/month'\nalgorithm = 'sliding-window'", 7, "takes no algorithm"),
        ("[[limit]]\nname = 'b'\nrate = '3 concurrent'\nburst = 4", 7, "no burst"),
        ("[[limit]]\nname = 'b'\nrate = '3 concurrent'\nlease = true", 7, "requests in flight"),
        ("[[limit]]\nname = 'b'\nrate = '3 concurrent'\nmax_debt = 1", 7, "no debt"),
        ("[[limit]]\nname = 'b'\nrate = '3 concurrent'\nslot_timeout = '5ms'", 7, "100 ms to 1 hour"),
        ("[[limit]]\nname = 'b'\nrate = '1,000/min'", 6, "\"1000/min\""),
        ("[[limit]]\nname = 'b'\nrate = “1/s”", 6, "straight quotes"),
        ("cost =\u{a0}5", 4, "non-breaking"),
        ("rate = '2/s'", 4, "duplicate key"),
        ("```", 4, "Markdown fence"),
        ("[[limit]]\nname = 'b'\nrate = '100/hour;1000/day'", 6, "a [[limit]] or a `Rule` for each"),
    ];
    for (text, line, fix) in cases {
        says(Config::parse(&format!("{LIMIT}{text}")), &[&format!("<rules>:{line}: "), fix]);
    }
}

#[test]
fn a_mistake_in_another_section_does_too_and_shows_no_secret() {
    let cases = [
        ("[[limits]]", 1, "did you mean \"limit\""),
        ("```toml\n[store]", 1, "Markdown fence"),
        ("[store]\nurl = 'redis://default:57#hunter2@cache'", 2, "%23"),
        ("[store]\nurl = 'redis://a'\npassword_file = 'absent'", 3, "cannot read absent"),
        ("[store]\nurl = 'redis://a'\npassword = 'hunter2'\npassword_file = 'a'", 1, "only one"),
        ("[store]\nprefix = 'a'", 1, "add `url`"),
        ("[store]\nurl = 'redis://:hunter2@cache:x'", 2, "redis://user:password@host"),
        ("[store]\npassword = 'hunter2", 2, "invalid TOML"),
        ("[store]\npassword = 'hunter2${'", 2, "${NAME}"),
        ("[store]\nurl = 'redis://a'\ncluster = 'redis://b'", 1, "only one"),
        ("[store]\nurl = 'redis://a'\ninstances = 0", 3, "1 or more"),
        ("[store]\nurl = 'redis://a'\nca_file = 'absent.pem'", 3, "absent.pem"),
        ("[store]\nsentinel = { master = '', urls = 'redis://a' }", 2, "the name is empty"),
        ("[store]\nsentinel = { urls = 'redis://a' }", 2, "`master` is missing"),
        ("[client_ip]\ntrusted_proxies = ['10/8']", 2, "\"10.0.0.0/8\""),
        ("[client_ip]\ntrusted_proxies = '10.0.0.1'\ntrusted_hops = 1", 3, "only one"),
        ("[client_ip]\ntrusted_hops = 0", 2, "1 to 16"),
        ("[client_ip]\nipv6_prefix = 0", 2, "1 to 128"),
        ("[response]\nheaders = ['draft-6', 'draft-8']", 2, "one draft"),
        ("[exempt]\npaths = 'healthz'", 2, "slash"),
        ("[[limit]]\nname = 'a'\nrate = '1/s'\nkey = 'bearer'\noverrides = { hunter2 = '5' }", 5, "100/min"),
    ];
    for (text, line, fix) in cases {
        assert!(!says(Config::parse(text), &[&format!("<rules>:{line}: "), fix]).contains("hunter2"));
    }
}

#[test]
fn the_value_of_a_variable_is_never_quoted() {
    let variable = "${CARGO_PKG_NAME}";
    for text in [
        format!("key = '{variable}:x'"),
        format!("overrides = {{ '::1' = '\"{variable}' }}"),
        format!("paths = '{variable}'"),
    ] {
        assert!(!says(Config::parse(&format!("{LIMIT}{text}")), &[variable]).contains("weir-tests"));
    }
}

#[test]
fn files_that_are_missing_binary_or_huge_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weir.toml");
    says(Config::load(&path), &["weir.toml: cannot read"]);
    std::fs::write(&path, b"# one\n# caf\xe9").unwrap();
    says(Config::load(&path), &["weir.toml:2", "UTF-8"]);
    says(Config::load("/dev/zero"), &["16 MiB"]);
    says(Config::parse(&format!("a = {}", "[".repeat(100_000))), &["invalid TOML"]);

    let limit = |n: usize| format!("name = '{n}'\nrate = '1/s'\nreplaces = ['{}']\n", n + 1);
    let chain =
        |header: &str, count| (0..count).map(|n| format!("{header}\n{}", limit(n))).collect::<String>();
    let last = |n| format!("[[limit]]\nname = '{n}'\nrate = '1/s'");
    assert!(Config::parse(&(chain("[[limit]]", 9999) + &last(9999))).is_ok());
    for header in ["[[limit]]", "[[ limit ]]"] {
        says(Config::parse(&(chain(header, 10_000) + &last(10_000))), &[":40001: ", "over 10000 limits"]);
    }
}
