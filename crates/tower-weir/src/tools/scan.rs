//! Goes through the counters in Redis, a page at a time.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    model::{Key, StoreError, identity},
    store::redis::{Primary, RedisStore},
};

/// Reading so many takes Redis about a millisecond.
const PAGE: usize = 128;

/// A counter's name in Redis, taken apart.
pub(crate) struct Stored {
    pub(crate) key: Key,
    pub(crate) series: String,
    /// Set if this is what one tenant has of the key's pool.
    pub(crate) tenant: Option<Key>,
}

impl Stored {
    /// The limit's name, as keys have it.
    pub(crate) fn limit(&self) -> &str {
        self.series.rsplit_once(':').map_or("", |(name, _)| name)
    }
}

pub(crate) struct Scan<'a> {
    store: &'a RedisStore,
    /// The primaries that are left, and how far the last of them has been read.
    primaries: Vec<Primary>,
    cursor: String,
    last_page: Option<Instant>,
}

impl<'a> Scan<'a> {
    pub(crate) async fn start(store: &'a RedisStore) -> Result<Self, StoreError> {
        store.discover().await?;
        Ok(Self { store, primaries: store.primaries(), cursor: "0".to_owned(), last_page: None })
    }

    /// It first pauses for as long as the last page took its caller, up to 10 ms. A counter can come twice.
    pub(crate) async fn next_page(&mut self) -> Result<Option<Vec<Stored>>, StoreError> {
        let Some(primary) = self.primaries.last() else { return Ok(None) };
        if let Some(began) = self.last_page {
            sleep(began.elapsed().min(Duration::from_millis(10))).await;
        }
        self.last_page = Some(Instant::now());
        let start = identity::redis_key_start(self.store.prefix());
        let pattern = start.chars().flat_map(|c| ['\\', c]).chain(['*']).collect::<String>();
        let mut scan = redis::cmd("SCAN");
        let page =
            primary.query(scan.arg(&self.cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE)).await;
        let names: Vec<Vec<u8>>;
        (self.cursor, names) = page.map_err(|error| error.needing("add +scan to it"))?;
        if self.cursor == "0" {
            self.primaries.pop();
        }
        let stored = |name: &Vec<u8>| {
            let (key, series, tenant) =
                identity::split_redis_key(str::from_utf8(name).ok()?.strip_prefix(&start)?)?;
            Some(Stored { key, series: series.to_owned(), tenant })
        };
        Ok(Some(names.iter().filter_map(stored).collect()))
    }
}
