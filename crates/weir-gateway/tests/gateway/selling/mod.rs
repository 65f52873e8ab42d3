//! A seller's gateway: plans that are looked up, and responses that are billed at their true cost.

mod bodies;
mod costs;
mod example;
mod lookups;
mod providers;
mod sdks;
mod service;
mod settings;
mod tokens;

use tower_weir::{Key, Limit, Limiter};
use weir_tests::{Redis, until, web::Site};

use self::service::Service;
use crate::{Gateway, file, store};

const PLAN: &str = "1000000/month";
const RESERVED: u64 = 1000;

/// A gateway, with its Redis and the seller's service. The service takes `key-NAME` for the organisation NAME.
struct Shop {
    gateway: Gateway,
    admin: Site,
    service: Service,
    limiter: Limiter,
    redis: Redis,
}

/// The limit `tokens`, with these further lines.
fn tokens(lines: &str) -> String {
    format!(
        "\n[[limit]]\nname = 'tokens'\nkey = 'lookup:org'\nrate = '0/month'\ncost = {RESERVED}\n{lines}\n"
    )
}

impl Shop {
    async fn selling(lines: &str) -> Self {
        Self::open("", "", &tokens(lines)).await
    }

    async fn open(top: &str, lookup: &str, rest: &str) -> Self {
        let (service, redis) = (Service::start().await, Redis::durable());
        let address = service.address;
        let lookup = format!("[lookup]\nurl = 'http://{address}/plan'\n{lookup}\n");
        let text = file(address, &format!("admin = '127.0.0.1:0'\n{top}\n{}{lookup}{rest}", store(&redis)));
        let mut gateway = Gateway::launch(&text.replace("SERVICE", &address.to_string()), |command| {
            command.env("RUST_LOG", "weir=debug,tower_weir=debug");
        });
        let admin = Site::new(gateway.process.address_after("serving /metrics"));
        Self { gateway, admin, service, limiter: redis.limiter(), redis }
    }

    async fn send(&self, org: &str, line: &str, headers: &[&str], body: &str) -> weir_tests::web::Reply {
        let token = format!("authorization: Bearer key-{org}");
        self.gateway.site.send(line, &[&[token.as_str()], headers].concat(), body.to_owned()).await
    }

    async fn get(&self, org: &str) -> weir_tests::web::Reply {
        self.send(org, "/", &[], "").await
    }

    async fn used(&self, org: &str) -> Option<u64> {
        let usage = self.limiter.peek(&Limit::new("tokens", PLAN.parse().unwrap()), &Key::id(org)).await;
        usage.ok().map(|usage| usage.used())
    }

    async fn bills(&self, org: &str, units: u64) {
        let deadline = tokio::time::Instant::now() + weir_tests::PATIENCE;
        while self.used(org).await != Some(units) {
            assert!(
                tokio::time::Instant::now() < deadline,
                "{org} has {:?}, not {units}",
                self.used(org).await
            );
            tokio::time::sleep(weir_tests::ms(5)).await;
        }
    }

    async fn metric(&self, name: &str) -> u64 {
        let metrics = self.admin.get("/metrics").await.body;
        metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    }

    async fn reports_missing(&self, times: u64) {
        let name = r#"weir_uncounted_total{reason="cost_missing"}"#;
        until("the missing costs are counted", async || self.metric(name).await >= times).await;
        assert_eq!(self.metric(name).await, times);
    }

    async fn estimates(&self) -> u64 {
        self.metric(r#"weir_estimated_costs_total{limit="tokens"}"#).await
    }

    async fn reload(&self, old: &str, new: &str) {
        let path = self.gateway.path("weir.toml");
        let reloads = self.gateway.process.output().matches("reloaded").count();
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
        self.gateway.logs("reloaded", reloads + 1).await;
    }
}
