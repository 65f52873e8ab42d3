//! Who uses the most of each limit, across the fleet.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::time::sleep;

use super::scan::{Scan, Stored};
use crate::{
    limiter::{Attempt, Limiter, Usage},
    model::{Charge, Key, Limit, Quota, StoreError, StoreErrorKind},
    store::redis::RedisStore,
};

const LISTED: usize = 20;

/// The keys that are using one limit. See [`Limiter::top`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Top {
    /// The limit.
    pub limit: Limit,
    /// How many keys have used something or are blocked.
    pub keys: u64,
    /// How many of those have nothing left.
    pub at_limit: u64,
    /// How many more counters have another period or algorithm than their key's quota, and were not read.
    pub other_counters: u64,
    /// The 20 keys that have used the most, the first of them first.
    pub usages: Vec<Usage>,
    /// How many tenants have a part of a [fair](crate::Rule::fair_by) limit's pools.
    pub tenants: u64,
    /// The 20 of them that have the most.
    pub shares: Vec<Usage>,
}

impl Top {
    fn add(&mut self, usage: Usage) {
        let is_tenant = usage.tenant().is_some();
        let (count, list) = if is_tenant {
            (&mut self.tenants, &mut self.shares)
        } else {
            (&mut self.keys, &mut self.usages)
        };
        // SCAN can give a key twice.
        if usage.used() == 0 && usage.credits_spent() == 0 && (is_tenant || usage.blocked_for().is_none())
            || list.iter().any(|known| (known.key(), known.tenant()) == (usage.key(), usage.tenant()))
        {
            return;
        }
        *count += 1;
        self.at_limit += u64::from(!is_tenant && usage.available() == 0);
        let rank = |usage: &Usage| (Reverse(usage.used()), usage.remaining());
        list.insert(list.partition_point(|known| rank(known) <= rank(&usage)), usage);
        list.truncate(LISTED);
    }
}

impl Limiter {
    /// Reads every counter of these `limits` in Redis, and gives the keys that use the most. It changes nothing, and
    /// its memory does not grow with the keys. A limiter in memory has nothing to read.
    ///
    /// Redis does not store quotas, so `quota_of` gives each key's; live overrides are applied to that. `progress`
    /// is told how many counters have been read. The scan pauses after each page for as long as that took, up to 10 ms.
    ///
    /// # Errors
    ///
    /// If the store fails. Its ACL needs `+scan`.
    pub async fn top(
        &self,
        limits: impl IntoIterator<Item = Limit>,
        quota_of: impl Fn(&Limit, &Key) -> Quota,
        mut progress: impl FnMut(u64),
    ) -> Result<Vec<Top>, StoreError> {
        let mut tops = Vec::from_iter(limits.into_iter().map(|limit| Top {
            limit,
            keys: 0,
            at_limit: 0,
            other_counters: 0,
            usages: Vec::new(),
            tenants: 0,
            shares: Vec::new(),
        }));
        let Some(store) = self.redis_store() else { return Ok(tops) };
        self.refresh_overrides().await?;
        let places: HashMap<String, usize> =
            tops.iter().map(|top| top.limit.series().stored_name().to_owned()).zip(0..).collect();
        let charge_of =
            |limit: &Limit, key: Key| Charge::of(limit.alone().with_quota(quota_of(limit, &key)), key);
        // A key that an operator has blocked may have no counter for the scan to find.
        let mut blocked = HashSet::new();
        for (name, key, _) in self.named_blocks() {
            let Some(place) = tops.iter().position(|top| top.limit.name() == name) else { continue };
            let attempt = self.attempt([charge_of(&tops[place].limit, key.clone())].into());
            read_with_retries(&attempt, &attempt.charges[0])
                .await?
                .into_iter()
                .for_each(|usage| tops[place].add(usage));
            blocked.insert((place, key));
        }
        let mut scan = Scan::start(store).await?;
        let mut read = 0;
        while let Some(page) = scan.next_page().await? {
            let counter = |stored: &Stored| {
                let place = *places.get(stored.limit())?;
                let limit = &tops[place].limit;
                let pool = charge_of(&tops[place].limit, stored.key.clone());
                let charge = match &stored.tenant {
                    Some(tenant) => pool.fair_to(tenant, limit.fixed_weight(tenant).unwrap_or(1)),
                    None if blocked.contains(&(place, stored.key.clone())) => return None,
                    None => pool,
                };
                Some(((place, stored.series.clone()), charge))
            };
            let (found, charges): (Vec<_>, _) = page.iter().filter_map(counter).unzip();
            let attempt = self.attempt(charges);
            let mut reads = Vec::new();
            for ((place, series), charge) in found.into_iter().zip(&attempt.charges) {
                let old_tag =
                    charge.quota().old_tag().filter(|(tag, _)| series.rsplit(':').next() == Some(tag));
                // A billing period's key of format 1 is read with its new one, or in place of that if there is none
                // yet.
                if old_tag.is_some() && is_stored(store, charge).await? {
                    continue;
                }
                if (old_tag.is_some() || charge.limit.series().text() == series)
                    && !charge.quota().is_unlimited()
                    && charge.lookup.error().is_none()
                {
                    reads.push(read_with_retries(&attempt, charge).map(move |usage| (place, usage)));
                } else {
                    tops[place].other_counters += 1;
                }
            }
            for (place, usage) in join_all(reads).await {
                if let Some(usage) = usage? {
                    tops[place].add(usage);
                }
            }
            read += page.len() as u64;
            progress(read);
        }
        Ok(tops)
    }
}

async fn is_stored(store: &RedisStore, charge: &Charge) -> Result<bool, StoreError> {
    let mut name = Vec::new();
    charge.limit.series().write_redis_key(&mut name, store.prefix(), &charge.key);
    store.query(&charge.key, redis::cmd("EXISTS").arg(name)).await
}

/// A long scan must not end at one slow reply, or at one key that is not ours.
async fn read_with_retries(attempt: &Attempt<'_>, charge: &Charge) -> Result<Option<Usage>, StoreError> {
    let mut tries = 0;
    loop {
        tries += 1;
        match attempt.peek(charge).await {
            Err(error) if error.kind() == StoreErrorKind::BadKey => return Ok(None),
            Err(_) if tries < 4 => sleep(Duration::from_millis(250)).await,
            result => return result.map(Some),
        }
    }
}
