//! Envoy's rate limit service beside the proxy, with the same callers and keys.

use std::fs;

use weir_tests::{Nginx, Redis, free_port, web::Site};

use crate::{
    gateway::weir,
    load::{Figures, Subject, Work, in_turn, table},
};

#[derive(Clone)]
enum Frontend {
    Proxy(Box<Site>),
    /// Envoy has one connection for each of its threads.
    Envoy(Vec<Site>),
}

impl Subject for Frontend {
    async fn admits(&mut self, client: u32) -> bool {
        match self {
            Self::Proxy(site) => site.send("/", &[&format!("x-client: {client}")], ()).await.status == 200,
            Self::Envoy(sites) => {
                let line = "POST /envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
                let site = &sites[client as usize % sites.len()];
                let reply = site.send(line, &["content-type: application/grpc"], message(client)).await;
                assert!(reply.body.len() > 5, "{reply:?}");
                reply.body[5..].starts_with("\x08\x01")
            }
        }
    }
}

/// A request in the domain `d`, with the one entry `client`.
fn message(client: u32) -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let entry = [field(1, b"client"), field(2, client.to_string().as_bytes())].concat();
    let request = [field(1, b"d"), field(2, &field(1, &entry))].concat();
    [&[0, 0, 0, 0, request.len() as u8], &request[..]].concat()
}

pub async fn run() {
    let (folder, redis, frontend) = (tempfile::tempdir().unwrap(), [Redis::start()], free_port());
    let upstream = Nginx::start("1", "", "return 200 'hello';");
    let yaml =
        "domain: d\ndescriptors: [{ key: client, rate_limit: { unit: minute, requests_per_unit: 100 } }]";
    fs::write(folder.path().join("d.yaml"), yaml).unwrap();
    let rules = format!(
        "[envoy]\nlisten = '127.0.0.1:{frontend}'\nrules = 'd.yaml'\n[store]\nurl = '{}'\non_failure = 'closed'\ntimeout = '30s'\n\
         [[limit]]\nname = 'api'\nrate = '100/min fixed-window'\nkey = 'id:x-client'",
        redis[0].url()
    );
    let (_weir, proxy) = weir(folder.path(), upstream.port, &rules);
    let address = |port: u16| ([127, 0, 0, 1], port).into();
    let frontends = [
        Frontend::Proxy(Site::new(address(proxy)).into()),
        Frontend::Envoy([frontend; 2].map(address).map(Site::http2).into()),
    ];

    let figures = in_turn(&frontends, Work { callers: 100, keys: 100_000 }, &redis).await;
    table("100 callers, 100,000 keys", &format!("frontend | {}", Figures::HEADER));
    for (name, figures) in ["proxy", "Envoy's service"].iter().zip(figures) {
        println!("| {name} | {figures} |");
    }
}
