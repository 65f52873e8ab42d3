use std::process::Command;

use weir_tests::{Process, free_port, until, web::Site};

use crate::{Output, weir};

#[tokio::test(flavor = "multi_thread")]
async fn the_sellers_example_starts_with_one_command_and_gives_an_invoice() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/seller");
    let ports =
        ["PORT", "SERVICE_PORT", "REDIS_PORT", "CONSOLE_PORT"].map(|name| (name, free_port().to_string()));
    let mut command = Command::new(format!("{folder}/run"));
    let mut example = Process::spawn(command.envs(ports.clone()).env("WEIR", env!("CARGO_BIN_EXE_weir")));
    let site = Site::new(example.address_after("frontend=\"proxy\""));
    let ask = async |key: &str, body: &'static str| {
        site.send("POST /v1/chat/completions", &[&format!("authorization: Bearer {key}")], body).await
    };
    let stream = r#"{"stream":true,"max_tokens":50,"messages":[{"role":"user","content":"one two three"}]}"#;
    let streamed = ask("sk-acme", stream).await;
    let long = r#"{"max_tokens":450,"messages":[{"role":"user","content":"one two three"}]}"#;
    let statuses = [
        ask("sk-hobby", long).await.status,
        ask("sk-hobby", long).await.status,
        ask("sk-wrong", long).await.status,
    ];

    let usage = || {
        Output::of(weir().current_dir(folder).envs(ports.clone()).args([
            "usage",
            "weir.toml",
            "tokens",
            "--csv",
        ]))
    };
    let has_row =
        |key: &str, units: &str| usage().out.lines().any(|row| row.starts_with(key) && row.contains(units));
    let invoice =
        until("the invoice is right", async || has_row("id:acme", ",203,") && has_row("id:hobby", ",1803,"));
    let mail = until("the mail is sent", async || example.output().contains("hobby has used 80%"));
    // The script stops its servers at a signal, so it must get one even if the test fails.
    let checks = futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(async {
        (invoice.await, mail.await)
    }))
    .await;
    example.signal("TERM");
    until("the example has stopped", async || example.exit_status().is_some()).await;
    assert!(checks.is_ok(), "{}", example.output());
    assert!(
        streamed.body.ends_with("data: [DONE]\n\n") && !streamed.body.contains("prompt_tokens"),
        "{streamed:?}"
    );
    assert_eq!(statuses, [200, 402, 401]);
}
