use std::collections::BTreeSet;

use tower_weir::config::Config;

/// The keys that the parser takes below `prefix`. It lists them when it meets one that it does not know.
fn accepted(prefix: &str) -> BTreeSet<String> {
    let text = format!("limit.name = 'a'\nlimit.rate = '1/day'\n{prefix}zzzzzzzz = 1");
    let error = Config::parse(&text).unwrap_err().to_string();
    let Some((_, list)) = error.split_once("unknown key \"zzzzzzzz\"; use one of ") else {
        return [prefix.trim_end_matches('.').to_owned()].into();
    };
    list.split(", ").flat_map(|key| accepted(&format!("{prefix}{}.", key.trim_matches('"')))).collect()
}

#[test]
fn the_manual_lists_exactly_the_keys_that_the_parser_takes() {
    let (_, settings) =
        include_str!("../../../../docs/reference/file.md").split_once("## Each `[[limit]]`").unwrap();
    let rows = settings.lines().filter(|line| line.starts_with("| `"));
    let keys = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    // The gateway knows the keys of these sections, and its tests compare those.
    let section =
        |key: &str| ["envoy", "lookup", "notify", "console"].into_iter().find(|name| key.starts_with(name));
    let keys = keys.map(|key| section(key).unwrap_or(key));
    assert_eq!(BTreeSet::from_iter(keys), BTreeSet::from_iter(accepted("").iter().map(String::as_str)));
}
