//! What asking Weir costs nginx, and how many questions Weir answers beside the requests that it proxies.

use weir_tests::{Nginx, Redis, free_port};

use crate::{
    gateway::{ROUNDS, weir, wrk},
    load::{grouped, quantile, table},
};

pub fn run() {
    let (folder, redis, door) = (tempfile::tempdir().unwrap(), Redis::start(), free_port());
    let upstream = Nginx::start("1", "", "return 200 'hello';");
    let rules = format!(
        "forward_auth = '127.0.0.1:{door}'\nclient_ip.trusted_proxies = '127.0.0.1'\n\
         [store]\nurl = '{}'\non_failure = 'closed'\n[[limit]]\nname = 'api'\nrate = '1000000000/min'",
        redis.url()
    );
    let (_weir, proxy) = weir(folder.path(), upstream.port, &rules);
    // The recipe is made to fail closed, so that every request that passes has been asked about.
    let recipe = include_str!("../../proxies/nginx.conf")
        .replace("error_page 502 504 = @weir_away;", "")
        .replace(":3000", &format!(":{}", upstream.port))
        .replace(":8082", &format!(":{door}"));
    let [alone, asking] = [recipe.replace("auth_request /_weir;", ""), recipe].map(|text| {
        let port = free_port();
        Nginx::with(port, "auto", &text.replace(":8000", &format!(":{port} reuseport")))
    });

    let ports = [alone.port, asking.port, proxy, door];
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| ports.map(|port| wrk(port, 1))));
    assert!(rounds.iter().flatten().all(|figures| figures[4] == 0.0), "some requests were refused");
    let median =
        |of: &dyn Fn(&[[f64; 5]; 4]) -> f64| quantile(&mut Vec::from_iter(rounds.iter().map(of)), 0.5);
    table("100 connections, one busy key in Redis", "server | requests/s | p99 ms | ratio");
    for (n, name) in
        ["nginx alone", "nginx, asking weir", "weir, proxying", "weir, answering"].iter().enumerate()
    {
        let (rate, p99) = (grouped(median(&|round| round[n][0])), median(&|round| round[n][2]));
        println!(
            "| {name} | {rate} | {p99:.1} | {:.2} |",
            median(&|round| round[n][0] / round[n / 2 * 2][0])
        );
    }
}
