//! The page in headless Chromium. `browser.py` has the steps, and asks this side to stop and start Redis.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use weir_tests::Redis;

use super::{Api, LIMITS, TOKEN, gateway};
use crate::Gateway;

#[tokio::test(flavor = "multi_thread")]
async fn someone_on_call_finds_a_key_raises_it_blocks_another_and_undoes_both() {
    let mut redis = Redis::durable();
    let (first, api) = gateway(&redis, LIMITS).await;
    let second = Gateway::launch(&std::fs::read_to_string(first.path("weir.toml")).unwrap(), |_| {});
    let (_process, read_only) = Api::standalone(&first.folder, &["--read-only"]);

    let mut python = Command::new(std::env::var("WEIR_PYTHON").expect("use tests/run"));
    python.args(["-u", "-c", include_str!("browser.py"), TOKEN, &read_only.token]);
    python.args(
        [&api.site, &read_only.site, &first.site, &second.site]
            .map(|site| format!("http://{}/", site.address)),
    );
    python.env("no_proxy", "*").env("NO_PROXY", "*").env("PYTHONUTF8", "1");
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, output) = (python.stdin.take().unwrap(), BufReader::new(python.stdout.take().unwrap()));
    tokio::task::block_in_place(|| {
        for request in output.lines() {
            match request.unwrap().as_str() {
                "stop Redis" => redis.process.kill(),
                _ => redis.restart(),
            }
            input.write_all(b"done\n").unwrap();
        }
        assert!(python.wait().unwrap().success());
    });
    first.logs("the console has made a change", 5).await;
}
