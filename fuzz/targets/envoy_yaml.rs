//! Any text is a domain of Envoy's limits that can be searched, or an error with its file and line.
#![no_main]
// The gateway is a program and no library, so this builds its readers from their source, and uses only a part of each.
#![allow(dead_code)]

#[path = "../../crates/weir-gateway/src/frontends/envoy/domains.rs"]
mod domains;
#[path = "../../crates/weir-gateway/src/frontends/envoy/fields.rs"]
mod fields;
#[path = "../../crates/weir-gateway/src/frontends/envoy/file.rs"]
mod file;
#[path = "../../crates/weir-gateway/src/frontends/envoy/key.rs"]
mod key;
#[path = "../../crates/weir-gateway/src/frontends/envoy/manifest.rs"]
mod manifest;
#[path = "../../crates/weir-gateway/src/frontends/envoy/tree.rs"]
mod tree;
#[path = "../../crates/weir-gateway/src/frontends/envoy/unit.rs"]
mod unit;
#[path = "../../crates/weir-gateway/src/frontends/envoy/yaml.rs"]
mod yaml;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (options, mut domains) =
        (file::Options { merges_domains: false, has_calendar_months: true }, domains::Domains::default());
    match file::read("f", text, options, &mut domains, &mut Vec::new()) {
        Ok(()) => {
            for (name, path) in &domains.paths {
                let _ = domains.counter(name, &path.parts[1..]);
            }
        }
        Err(error) => assert!(error.starts_with("f:"), "{error}"),
    }
});
