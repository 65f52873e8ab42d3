//! The addresses by which a Cluster's nodes announce themselves.

use tower_weir::{Key, RedisConfig};
use weir_tests::{Certificates, Cluster, Logs, Redis, block_until, patient};

use super::{decides_exactly, hasty, is_exact};

#[tokio::test]
async fn a_certificate_may_have_only_the_name_that_we_were_given() {
    let certificates = Certificates::for_names(&["localhost"]);
    let cluster = Cluster::with(false, |port| certificates.redis_config(port));
    let config = |host: &str| {
        let config = RedisConfig::cluster([format!("rediss://{host}:{}", cluster.nodes[0].port)]);
        config.ca_pem(&*certificates.ca).client_pem(&*certificates.certificate, &*certificates.key)
    };
    is_exact(&hasty(config("localhost"))).await;
    assert!(cluster.nodes.iter().all(|node| !node.keys().is_empty()));
    super::reports(&hasty(config("127.0.0.1")), "not valid for name").await;
}

#[tokio::test]
async fn a_cluster_that_prefers_hostnames_and_has_none() {
    let cluster = Cluster::start(false);
    // Redis 6.2 has no hostnames, and so always announces an address.
    for node in cluster.nodes.iter().filter(|node| node.has_setting("cluster-preferred-endpoint-type")) {
        node.run("CONFIG SET cluster-preferred-endpoint-type hostname");
    }
    for config in [cluster.config(), cluster.nodes[0].url().into()] {
        let limiter = patient().redis(config).unwrap();
        for shard in 0..3 {
            assert!(decides_exactly(&limiter, &cluster.keys_on(shard, 1)[0]).await);
        }
    }
}

#[tokio::test]
async fn a_node_that_announces_no_address_is_reached_where_it_was_asked() {
    let (node, logs) = (Cluster::of_one_node("cluster-announce-ip 0.0.0.0"), Logs::capture());
    block_until("it announces that", || node.get::<String>("CLUSTER NODES").contains("0.0.0.0"));
    let limiter = patient().redis(RedisConfig::cluster([node.url()])).unwrap();
    assert!(decides_exactly(&limiter, &Key::global()).await);
    assert_eq!(limiter.health().servers()[0].name(), format!("127.0.0.1:{}", node.port));
    assert_eq!(logs.count("cluster-announce-hostname"), 1);
}

#[tokio::test]
async fn the_server_decides_whether_a_cluster_has_databases() {
    let has_databases = Redis::start().has_setting("cluster-databases");
    let node = Cluster::of_one_node(if has_databases { "cluster-databases 4" } else { "" });
    let limiter = hasty(RedisConfig::cluster([node.url() + "/2"]));
    if has_databases {
        is_exact(&limiter).await;
        assert!(node.info("db2").is_some());
    } else {
        super::reports(&limiter, "cluster mode").await;
    }
}
