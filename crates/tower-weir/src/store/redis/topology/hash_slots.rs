//! Which slot a key has, and which node has a slot.

use std::{collections::HashMap, ops::RangeInclusive};

use redis::Value;

use super::discovery;
use crate::{
    model::{Key, StoreError, StoreErrorKind},
    observe::LogInterval,
    store::redis::{
        connect::{Endpoint, Node},
        failure::{Address, unreadable},
    },
};

const SLOTS: u16 = 16384;

/// The key is the hash tag of all its counters.
pub(super) fn slot(key: &Key) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key.as_str().as_bytes()) % SLOTS
}

pub(super) struct Shard {
    pub(super) slots: RangeInclusive<u16>,
    pub(super) primary: Node,
    pub(super) replicas: Vec<Node>,
}

impl Shard {
    /// A key in one of these slots.
    pub(super) fn some_key(&self) -> Key {
        (0..1_000_000).map(Key::id).find(|key| self.slots.contains(&slot(key))).unwrap_or_else(Key::global)
    }
}

/// The lowest slot that none of the `shards` has. They are in order of slot.
pub(super) fn first_unserved<'a>(shards: impl Iterator<Item = &'a Shard>) -> Option<u16> {
    let mut next = 0;
    for shard in shards {
        if *shard.slots.start() > next {
            break;
        }
        next = shard.slots.end().saturating_add(1);
    }
    (next < SLOTS).then_some(next)
}

/// A node announces one of these when it does not know how others reach it.
fn is_unknown(host: &str) -> bool {
    matches!(host, "" | "?" | "0.0.0.0" | "::")
}

/// The node that `from` means when it redirects to `address`.
pub(super) fn redirected_to<'a>(
    (host, port): Address,
    from: &Node,
    shards: impl Iterator<Item = &'a Shard>,
) -> Node {
    // The map may know the node, and with it its hostname or its real address.
    let mut known = shards.flat_map(|shard| shard.replicas.iter().chain([&shard.primary]));
    let is_meant =
        |node: &&Node| node.port == port && (node.host == host || is_unknown(&host) && *node != from);
    known.find(is_meant).cloned().unwrap_or_else(|| {
        let host = if is_unknown(&host) { from.host.clone() } else { host };
        Node { host, port, hostname: None }
    })
}

pub(super) async fn read(node: Endpoint) -> Result<Vec<Shard>, StoreError> {
    let (ranges,): (Vec<Value>,) =
        discovery::ask(&node, &mut None, redis::pipe().cmd("CLUSTER").arg("SLOTS")).await?;
    if ranges.is_empty() {
        return Err(StoreError::new(
            StoreErrorKind::Server,
            format!("Redis at {node} knows of no Cluster slots"),
        ));
    }
    let asked = node.host();
    let shards = ranges.iter().map(|range| shard(range, &asked)).collect::<Option<_>>();
    shards.ok_or_else(|| unreadable(&node.to_string()))
}

fn shard(range: &Value, asked: &str) -> Option<Shard> {
    let [first, last, primary, replicas @ ..] = range.as_sequence()? else { return None };
    Some(Shard {
        slots: number(first)?..=number(last)?,
        primary: node(primary, asked)?,
        replicas: replicas.iter().filter_map(|replica| node(replica, asked)).collect(),
    })
}

/// Reads a node's host, its port, its id, and from Redis 7 on its other addresses.
fn node(announced: &Value, asked: &str) -> Option<Node> {
    let [host, port, rest @ ..] = announced.as_sequence()? else { return None };
    let host = redis::from_redis_value_ref::<Option<String>>(host).ok()?.unwrap_or_default();
    let others = rest.get(1).and_then(|others| redis::from_redis_value_ref(others).ok());
    let mut others: HashMap<String, String> = others.unwrap_or_default();
    let usable =
        [Some(host.clone()), others.remove("ip")].into_iter().flatten().find(|host| !is_unknown(host));

    static WARNING: LogInterval = LogInterval::new();
    // An empty host is the documented way to mean the one that was asked. The others are mistakes.
    if usable.is_none() && !host.is_empty() && WARNING.is_due() {
        tracing::warn!(
            announced = host,
            using = asked,
            "a Cluster node announces no usable address; set its cluster-announce-hostname or cluster-announce-ip"
        );
    }
    let host = usable.unwrap_or_else(|| asked.to_owned());
    Some(Node { host, port: number(port)?, hostname: others.remove("hostname") })
}

fn number(value: &Value) -> Option<u16> {
    redis::from_redis_value_ref(value).ok()
}
