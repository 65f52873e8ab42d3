//! The console: its API, its page in a browser, and the refusals in `weir top`.

mod access;
mod billing;
mod browser;
mod keys;
mod refusals;

use serde_json::Value;
use weir_tests::{
    Process, Redis, until,
    web::{Reply, Site},
};

use crate::{Gateway, file, mirror, store, weir};

const TOKEN: &str = "the-consoles-token";
const LIMITS: &str = "\n[[limit]]\nname = 'api'\nkey = 'id:x-tenant'\nrate = '5/day'\n\
                      [[limit]]\nname = 'calls'\nkey = 'id:x-tenant'\nrate = '1000/month'\n";

/// A client of a console.
struct Api {
    site: Site,
    token: String,
}

impl Api {
    /// The console whose URL a process has printed.
    fn printed_by(process: &mut Process) -> Self {
        let site = Site::new(process.address_after("#token="));
        let output = process.output();
        Self { site, token: output.split_once("#token=").unwrap().1.lines().next().unwrap().to_owned() }
    }

    /// Runs `weir console` on the `folder`'s file.
    fn standalone(folder: &tempfile::TempDir, flags: &[&str]) -> (Process, Self) {
        let mut process =
            Process::spawn(weir().current_dir(folder).args(["console", "weir.toml"]).args(flags));
        let api = Self::printed_by(&mut process);
        (process, api)
    }

    async fn send(&self, line: &str, headers: &[&str], body: String) -> Reply {
        let token = format!("authorization: Bearer {}", self.token);
        self.site.send(line, &[&[token.as_str()], headers].concat(), body).await
    }

    async fn get(&self, path: &str) -> Reply {
        self.send(path, &[], String::new()).await
    }

    async fn post(&self, path: &str, body: Value) -> Reply {
        self.send(&format!("POST {path}"), &[], body.to_string()).await
    }

    async fn shows_refused(&self, expected: Value) {
        let deadline = tokio::time::Instant::now() + weir_tests::PATIENCE;
        until("the refusals are published", async || {
            let reply = self.get("/api/refused").await;
            assert!(tokio::time::Instant::now() + weir_tests::ms(2000) < deadline, "{reply:?}");
            reply.json() == expected
        })
        .await;
    }
}

/// A gateway that serves the console. The `limits` can have other sections too.
async fn gateway(redis: &Redis, limits: &str) -> (Gateway, Api) {
    let console = format!("[console]\nlisten = '127.0.0.1:0'\ntoken = '{TOKEN}'\n");
    let mut gateway = Gateway::launch(&file(mirror().await.0, &(store(redis) + &console + limits)), |_| {});
    let api = Api {
        site: Site::new(gateway.process.address_after("serving the console")),
        token: TOKEN.to_owned(),
    };
    (gateway, api)
}

/// Sends so many requests as the `tenant`, and returns how many were admitted.
async fn ask(gateway: &Gateway, tenant: &str, times: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..times {
        admitted +=
            usize::from(gateway.site.send("/", &[&format!("x-tenant: {tenant}")], ()).await.status == 200);
    }
    admitted
}
