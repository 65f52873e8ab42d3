//! Lists the keys of one limit.

use std::collections::HashSet;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::scan::{Scan, Stored};
use crate::{
    limiter::Limiter,
    model::{Key, Limit, StoreError, StoreErrorKind, quote},
};

/// The tags of billing periods' keys, with those of state format 1.
const BILLING_TAGS: [&str; 6] = ["bill", "bw", "cd", "cw", "cm", "cy"];

impl Limiter {
    /// Every key that has a count under this `limit`'s name, once each and in no order. A billing period's key has one for at
    /// least 70 days after its last use.
    ///
    /// It scans Redis page by page as the stream is read, and on a Cluster every primary. It keeps 16 bytes for each key.
    /// While a Cluster moves slots, a key that moves can be missed.
    ///
    /// # Errors
    ///
    /// If the store fails. Its ACL needs `+scan`. In memory, only a billing period's keys can be listed.
    pub fn keys(
        &self,
        limit: &Limit,
    ) -> impl Stream<Item = Result<Key, StoreError>> + Send + Unpin + use<'_> {
        let limit = limit.clone();
        let Some(store) = self.redis_store().filter(|_| !limit.is_per_instance()) else {
            return stream::iter(self.keys_in_memory(&limit)).boxed();
        };
        let pages = stream::once(Scan::start(store)).map_ok(|scan| {
            stream::try_unfold(scan, async |mut scan| Ok(scan.next_page().await?.map(|page| (page, scan))))
        });
        // A scan can find a key twice, and a key can have several counters.
        let mut seen = HashSet::new();
        let new_keys = move |page: Vec<Stored>| {
            let keys = page.into_iter().filter(|stored| is_of(&limit, stored)).map(|stored| stored.key);
            stream::iter(Vec::from_iter(
                keys.filter(|key| seen.insert(limit.series().id_by_name(key))).map(Ok),
            ))
        };
        pages.try_flatten().map_ok(new_keys).try_flatten().boxed()
    }

    fn keys_in_memory(&self, limit: &Limit) -> Vec<Result<Key, StoreError>> {
        match self.memory_for(limit).filter(|_| limit.quota().is_billing_period()) {
            Some(memory) => memory.billed_keys(limit).into_iter().map(Ok).collect(),
            None => {
                let name = quote(limit.name());
                let problem = format!(
                    "limit {name} is counted in memory, which keeps only the keys of billing periods"
                );
                vec![Err(StoreError::new(StoreErrorKind::Invalid, problem))]
            }
        }
    }
}

fn is_of(limit: &Limit, stored: &Stored) -> bool {
    let is_billed = stored.series.rsplit(':').next().is_some_and(|tag| BILLING_TAGS.contains(&tag));
    stored.limit() == limit.series().stored_name() && (is_billed || !limit.quota().is_billing_period())
}
