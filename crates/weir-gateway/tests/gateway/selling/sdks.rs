//! The providers' own Python packages as clients. `tests/run` installs them.

use std::process::Command;

use super::{
    Shop,
    providers::{COST, PRICES, WORDS},
};
use crate::Output;

#[tokio::test(flavor = "multi_thread")]
async fn the_openai_and_anthropic_packages_work_and_are_billed() {
    let lines = format!("{PRICES}\nresponse.status = 402\ncosts = {{ '/v1/embeddings' = 2000000 }}");
    let shop = Shop::open("", "key = ['bearer', 'header:x-api-key']", &super::tokens(&lines)).await;
    let mut python = Command::new(std::env::var("WEIR_PYTHON").expect("use tests/run"));
    python.args(["-c", include_str!("sdks.py"), &shop.gateway.site.address.to_string(), &WORDS.concat()]);
    python.env("no_proxy", "*").env("NO_PROXY", "*").env("PYTHONUTF8", "1");
    tokio::task::block_in_place(|| Output::of(&mut python)).says(0, &["done"]);

    // The prompt is estimated at one token, and the text at six.
    for (api, estimate) in [("chat", 2 + 60), ("responses", 2 + 60), ("messages", 230 + 60)] {
        for (way, cost) in [
            ("plain", COST),
            ("whole", COST),
            ("bytes", COST),
            ("pause", COST),
            ("hang", estimate),
            ("break", estimate),
        ] {
            shop.bills(&format!("{api}-{way}"), cost).await;
        }
    }
    shop.bills("usage", COST).await;
    shop.bills("free", 0).await;
}
