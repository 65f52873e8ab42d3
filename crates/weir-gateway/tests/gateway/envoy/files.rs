use std::{fs, os::unix::fs::symlink};

use weir_tests::{until, web::Site};

use super::{SECTION, ask, descriptor, post, quota, service, yaml, yearly};
use crate::{Gateway, Output, folder_with, run_in, weir};

fn check(text: &str) -> Output {
    run_in(&folder_with(&[("weir.toml", SECTION), ("rules/d.yaml", text)]), "check")
}

#[test]
fn a_mistake_is_refused_with_its_file_and_line() {
    let limit = |fields: &str| format!("- key: a\n  rate_limit: {{ {fields} }}");
    for (descriptors, words) in [
        ("- key: a\n- value: b".to_owned(), "key is missing"),
        ("- key: a\n- key: a".to_owned(), "same value"),
        ("- { key: a, value: b* }\n- { key: a, value: b* }".to_owned(), "same value"),
        ("- key: a\n  share_threshold: true".to_owned(), "needs a `*`"),
        ("- key: a\n  ratelimit: {}".to_owned(), "did you mean \"rate_limit\""),
        ("- key: a\n- b".to_owned(), "expected keys with values"),
        ("- key: a\n  key: b".to_owned(), "twice"),
        ("- key: a\n  value: b: c".to_owned(), "invalid YAML"),
        (limit("requests_per_unit: 1"), "missing or unknown"),
        (limit("unit: fortnight"), "missing or unknown"),
        (limit("unit: day, unlimited: true"), "has none"),
        (limit("unit: day, requests_per_unit: -1"), "whole number"),
        (limit("unit: day, replaces: [{ name: '' }]"), "empty name"),
        (limit("unit: day, name: n, replaces: [{ name: n }]"), "replaces itself"),
        (limit("unit: day, burst: 5"), "token-bucket"),
        (limit("unit: day, algorithm: sliding-windw"), "sliding-window"),
    ] {
        check(&yaml(&descriptors)).says(1, &["d.yaml:4: ", words]);
    }
    check("```yaml\ndomain: d\n```").says(1, &["Markdown fence"]);
    check("domain:\u{a0}d\ndescriptors: []").says(1, &["non-breaking space"]);
    check("descriptors: []").says(1, &["d.yaml:1: ", "domain is missing"]);
    run_in(&folder_with(&[("weir.toml", SECTION)]), "check").says(1, &["weir.toml:3: ", "cannot read"]);
}

#[test]
fn a_key_at_the_wrong_level_and_a_switch_in_the_environment_get_warnings() {
    check(&yaml("- key: a\n  rate_limit: { unit: day, requests_per_unit: 1, shadow_mode: true }"))
        .says(0, &["warning: ", "d.yaml:4: `shadow_mode` is ignored at this level"]);
    let folder = folder_with(&[("weir.toml", SECTION), ("rules/d.yaml", "domain: d")]);
    Output::of(weir().current_dir(&folder).args(["check", "weir.toml"]).env("SHADOW_MODE", "true"))
        .says(0, &["warning: SHADOW_MODE is set", "have no limit"]);
}

#[test]
fn a_file_that_is_huge_deep_or_full_of_aliases_is_refused_with_the_limit() {
    check(&"# padding\n".repeat(500_000)).says(1, &["over 4 MiB"]);
    for opening in ["[", "{a: ", "- "] {
        check(&opening.repeat(100_000)).says(1, &["over 64 deep"]);
    }
    check(&yaml(&format!("- key: {}", "k".repeat(100_000)))).says(1, &["d.yaml:3: ", "over 1024 bytes"]);
    let levels = (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)));
    check(&format!("a0: &a0 x\n{}", levels.collect::<String>())).says(1, &["over 500000 values"]);
}

#[tokio::test]
async fn a_file_means_the_same_with_aliases_or_as_windows_saves_it() {
    let text = "\u{feff}---\r\ndomain: d\r\n\r\ndescriptors:\r\n  - key: a\r\n    rate_limit: &usual\r\n      unit: Year\r\n      \
                requests_per_unit: 5\r\n  - key: b\r\n    rate_limit: { <<: *usual, requests_per_unit: 1_000 }\r\n";
    let service = Gateway::in_folder(folder_with(&[("weir.toml", SECTION), ("rules/d.yml", text)]), |_| {});
    assert_eq!([quota(&service, "a=1").await, quota(&service, "b=1").await], [5, 1000]);
}

#[tokio::test]
async fn a_domain_is_in_two_files_only_when_merging_is_on() {
    let [a, b] = ["a", "b"].map(|key| yaml(&format!("- {{ key: {key}, {} }}", yearly(5))));
    let folder =
        |section: &str| folder_with(&[("weir.toml", section), ("rules/a.yaml", &a), ("rules/b.yaml", &b)]);
    run_in(&folder(SECTION), "check").says(1, &["b.yaml:1: ", "a.yaml", "merge_domain_config"]);
    let service = Gateway::in_folder(folder(&format!("{SECTION}merge_domain_config = true")), |_| {});
    assert_eq!([quota(&service, "a=1").await, quota(&service, "b=1").await], [5, 5]);
}

#[tokio::test]
async fn files_reload_through_a_config_maps_links_and_one_bad_file_keeps_the_old_set() {
    let text = |requests: u32| yaml(&format!("- {{ key: a, {} }}", yearly(requests)));
    let service = service(&format!("- {{ key: a, {} }}", yearly(10)), "");
    let path = |name: &str| service.path(&format!("rules/{name}"));
    let swap = |target: &str, name: &str| {
        symlink(target, path("..spare")).unwrap();
        fs::rename(path("..spare"), path(name)).unwrap();
    };
    ask(&service, &["a=counted"]).await;
    for requests in [20, 30] {
        fs::create_dir(path(&format!("..{requests}"))).unwrap();
        fs::write(path(&format!("..{requests}/d.yaml")), text(requests)).unwrap();
        swap(&format!("..{requests}"), "..data");
        if requests == 20 {
            swap("..data/d.yaml", "d.yaml");
        }
        until("the new quota applies", async || quota(&service, "a=1").await == requests).await;
    }
    assert_eq!(ask(&service, &["a=counted"]).await.json()["statuses"][0]["limitRemaining"], 28);

    fs::write(path("other.yaml"), "domain: [").unwrap();
    fs::write(path("..30/d.yaml"), text(40)).unwrap();
    service.logs("other.yaml:", 1).await;
    assert_eq!(quota(&service, "a=1").await, 30);
    fs::remove_file(path("other.yaml")).unwrap();
    until("the fixed set applies", async || quota(&service, "a=1").await == 40).await;
}

#[test]
fn the_manual_lists_exactly_the_keys_of_the_section() {
    let error = |section: &str| {
        let output = run_in(&folder_with(&[("weir.toml", section), ("rules/d.yaml", "domain: d")]), "check");
        output.err
    };
    let unknown = error(&format!("{SECTION}zzzzzzzz = true"));
    let (_, list) = unknown.trim().split_once("weir.toml:4: unknown key \"zzzzzzzz\"; use one of ").unwrap();
    let rows = include_str!("../../../../../docs/reference/file.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `envoy."));
    assert_eq!(
        Vec::from_iter(rows.map(|row| format!("{:?}", row.split('`').next().unwrap()))).join(", "),
        list
    );
    assert!(error("[envoy]\nrules = 'rules'").contains("weir.toml:1: envoy: `listen` is missing"));
}

#[tokio::test]
async fn a_kubernetes_manifest_is_read_as_the_files_in_its_config_maps() {
    let manifest = |limit: &str| {
        format!(
            "apiVersion: v1\nkind: Service\nmetadata: {{ name: ratelimit }}\n---\napiVersion: v1\nkind: ConfigMap\ndata:\n  \
             statsd.yaml: |\n    mappings: []\n  config.yaml: |\n    domain: d\n    descriptors:\n      - key: a\n        {limit}\n"
        )
    };
    let service = Gateway::in_folder(
        folder_with(&[("weir.toml", SECTION), ("rules/k.yaml", &manifest(&yearly(5)))]),
        |_| {},
    );
    assert_eq!(quota(&service, "a=1").await, 5);
    check(&manifest("ratelimit: {}")).says(1, &["d.yaml:14: ", "did you mean \"rate_limit\""]);
    check("apiVersion: v1\nkind: Service").says(1, &["no ConfigMap"]);
}

#[test]
fn the_originals_other_variables_get_what_to_set_instead() {
    let folder = folder_with(&[("weir.toml", SECTION), ("rules/d.yaml", "domain: d")]);
    let check =
        |name, value| Output::of(weir().current_dir(&folder).args(["check", "weir.toml"]).env(name, value));
    for (name, value, fix) in [
        ("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT", "true", "count_denied"),
        ("CONFIG_TYPE", "GRPC_XDS_SOTW", "no xDS"),
        ("CACHE_KEY_PREFIX", "a", "`prefix`"),
        ("LIMIT_RESPONSE_HEADERS_ENABLED", "true", "enable_x_ratelimit_headers"),
        ("LIMIT_RESET_HEADER", "Reset", "enable_x_ratelimit_headers"),
    ] {
        check(name, value).says(0, &[name, fix]);
    }
    assert!(!check("CONFIG_TYPE", "FILE").out.contains("CONFIG_TYPE"));
}

#[tokio::test]
async fn an_unknown_domain_and_an_unmatched_descriptor_do_not_pass_in_silence() {
    let rules = format!("domain: edge\ndescriptors: [{{ key: a, {} }}]", yearly(5));
    let files = [("weir.toml", &*format!("admin = '127.0.0.1:0'\n{SECTION}")), ("rules/d.yaml", &rules)];
    let mut service = Gateway::in_folder(folder_with(&files), |_| {});
    let admin = Site::new(service.process.address_after("serving /metrics"));
    for domain in ["egde", "edge"] {
        let request = serde_json::json!({ "domain": domain, "descriptors": [descriptor("b=1")] });
        assert_eq!(post(&service, request).await.status, 200);
    }
    service.logs("did you mean", 1).await;
    let metrics = admin.get("/metrics").await.body;
    for line in [
        r#"weir_uncounted_total{reason="unknown_domain"} 1"#,
        r#"weir_envoy_unmatched_total{domain="edge"} 1"#,
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}
