//! Which slot a key has, and which node has a slot.

use std::ops::RangeInclusive;

use redis::{ConnectionAddr, Value};

use crate::{
    error::{StoreError, StoreErrorKind},
    key::Key,
    store::redis::{
        discovery,
        endpoint::Endpoint,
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
    pub(super) primary: Address,
    pub(super) replicas: Vec<Address>,
}

impl Shard {
    /// A key in one of these slots.
    pub(super) fn some_key(&self) -> Key {
        (0..1_000_000).map(Key::id).find(|key| self.slots.contains(&slot(key))).unwrap_or_else(Key::global)
    }
}

/// A node that does not know its own host leaves it out, meaning the one that was asked.
pub(super) fn resolve((host, port): Address, asked: &str) -> Address {
    (if host.is_empty() { asked.to_owned() } else { host }, port)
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
    let asked = match node.0.addr() {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => host.as_str(),
        _ => "localhost",
    };
    let shards = ranges.iter().map(|range| shard(range, asked)).collect::<Option<_>>();
    shards.ok_or_else(|| unreadable(&node.to_string()))
}

fn shard(range: &Value, asked: &str) -> Option<Shard> {
    let number = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        Some(resolve((host.unwrap_or_default(), number(port)?), asked))
    };
    let [first, last, primary, replicas @ ..] = range.as_sequence()? else { return None };
    Some(Shard {
        slots: number(first)?..=number(last)?,
        primary: address(primary)?,
        replicas: replicas.iter().filter_map(address).collect(),
    })
}
