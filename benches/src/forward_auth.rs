//! What asking Weir costs nginx, and how many questions Weir answers beside the requests that it proxies.

use weir_tests::{Nginx, Redis, free_port};

use crate::{
    gateway::{ROUNDS, weir, wrk},
    load::{grouped, quantile, table},
};

pub fn run() {
    let (folder, redis) = (tempfile::tempdir().unwrap(), Redis::start());
    let (upstream, yes) =
        (Nginx::start("1", "", "return 200 'hello';"), Nginx::start("auto", "", "return 200;"));
    let start = |store: &str| {
        let frontend = free_port();
        let rules = format!(
            "forward_auth = '127.0.0.1:{frontend}'\nclient_ip.trusted_proxies = '127.0.0.1'\n\
             {store}\n[[limit]]\nname = 'api'\nrate = '1000000000/min'"
        );
        (weir(folder.path(), upstream.port, &rules), frontend)
    };
    let (_in_memory, memory_frontend) = start("");
    let ((_on_redis, proxy), frontend) =
        start(&format!("[store]\nurl = '{}'\non_failure = 'closed'", redis.url()));

    // The recipe is made to fail closed, so that every request that passes has been asked about.
    let recipe = include_str!("../../proxies/nginx.conf")
        .replace("error_page 502 504 = @weir_unavailable;", "")
        .replace(":3000", &format!(":{}", upstream.port));
    let asking = |frontend: u16| recipe.replace(":8082", &format!(":{frontend}"));
    let recipes = [
        recipe.replace("auth_request /_weir;", ""),
        asking(yes.port),
        asking(memory_frontend),
        asking(frontend),
    ];
    let fronts = recipes.map(|text| {
        let port = free_port();
        Nginx::with(port, "auto", &text.replace(":8000", &format!(":{port} reuseport")))
    });

    // Each has its name, its port, and the row that its ratio is to.
    let rows = [
        ("nginx alone", fronts[0].port, 0),
        ("nginx, asking an nginx that always says yes", fronts[1].port, 0),
        ("nginx, asking weir in memory", fronts[2].port, 0),
        ("nginx, asking weir on Redis", fronts[3].port, 0),
        ("weir on Redis, proxying", proxy, 4),
        ("weir on Redis, answering", frontend, 4),
    ];
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| rows.map(|(_, port, _)| wrk(port, 1))));
    assert!(rounds.iter().flatten().all(|figures| figures[4] == 0.0), "some requests were refused");
    let median =
        |of: &dyn Fn(&[[f64; 5]; 6]) -> f64| quantile(&mut Vec::from_iter(rounds.iter().map(of)), 0.5);
    table("100 connections, one busy key", "server | requests/s | p99 ms | ratio");
    for (n, (name, _, reference)) in rows.into_iter().enumerate() {
        let (rate, p99) = (grouped(median(&|round| round[n][0])), median(&|round| round[n][2]));
        println!(
            "| {name} | {rate} | {p99:.1} | {:.2} |",
            median(&|round| round[n][0] / round[reference][0])
        );
    }
}
