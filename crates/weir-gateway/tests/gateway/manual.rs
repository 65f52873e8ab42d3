//! Runs the manual. A block such as `toml weir.toml` is a file, and a `console` block is commands with their output,
//! in which `…` stands for any text.

use std::{env, fs, path::Path, process::Command};

use axum::Router;
use weir_tests::{Process, Redis, free_port, web::serve};

use super::{Output, folder_with};

/// Each block's first line, and its text.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

fn matches(expected: &str, actual: &str) -> bool {
    let mut parts = expected.trim_end().split('…');
    let rest = actual.trim_end().strip_prefix(parts.next().unwrap());
    let rest = rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some_and(|rest| rest.is_empty() || expected.trim_end().ends_with('…'))
}

/// Gives how many commands it has run.
fn run_page(page: &str, upstream: u16) -> usize {
    // A busy machine must not make a request fail open.
    let mut page =
        page.replace("[store]\n", "[store]\ntimeout = '30s'\n").replace(":3000", &format!(":{upstream}"));
    for port in [":8080", ":8081", ":8082"] {
        page = page.replace(port, &format!(":{}", free_port()));
    }
    let (blocks, redis) = (blocks(&page), Redis::start());
    let files = blocks.iter().filter_map(|(head, text)| Some((head.split_once(' ')?.1, *text)));
    let folder = folder_with(&Vec::from_iter(files));
    let programs = Path::new(env!("CARGO_BIN_EXE_weir")).parent().unwrap().display();
    let shell = |line: &str| {
        let mut command = Command::new("sh");
        command.current_dir(&folder).args(["-c", &format!("exec {line}")]).env_remove("RUST_LOG");
        command.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
        command.env("REDIS_URL", redis.url()).env("PLAN_TOKEN", "secret").env("no_proxy", "*");
        command
    };

    for (_, text) in blocks.iter().filter(|(head, _)| head.starts_with("toml")) {
        fs::write(folder.path().join("block.toml"), text).unwrap();
        let checked = Output::of(&mut shell("weir check block.toml"));
        assert!(checked.code == 0 && !checked.out.contains("warning"), "{text}{checked:?}");
    }
    let sessions = blocks.iter().filter(|(head, _)| *head == "console");
    let steps = Vec::from_iter(sessions.flat_map(|(_, text)| text.split("$ ").skip(1)));
    let mut servers = Vec::new();
    for (line, expected) in steps.iter().map(|step| step.split_once('\n').unwrap()) {
        if let Some(line) = line.strip_suffix(" &") {
            let mut server = Process::spawn(&mut shell(line));
            server.address_after("listening");
            servers.push(server);
        } else {
            let output = Output::of(&mut shell(line));
            assert!(output.code == 0 && matches(expected, &output.out), "$ {line}\n{expected}{output:?}");
        }
    }
    steps.len()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_rules_file_in_the_manual_is_valid_and_every_command_prints_what_it_shows() {
    let upstream = serve(Router::new().fallback(async || "hello")).await.port();
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    let pages = ["guides", "reference"].into_iter().flat_map(|part| fs::read_dir(docs.join(part)).unwrap());
    let texts = pages.map(|page| fs::read_to_string(page.unwrap().path()).unwrap());
    assert!(texts.map(|text| run_page(&text, upstream)).sum::<usize>() > 20);
}
