//! Finds the overrides and the blocks by name that Redis has lost, and puts them back. The latest fact wins.

use super::{
    snapshot::{Entry, KEPT_MS, NamedBlock},
    stored::{Fields, Stored, decode, encode_stamped, stamp},
};
use crate::{
    limiter::remote::Remote,
    model::{Charge, Key, Limit, StoreError},
    store::{Listener, Operation},
};

/// A block with no more than this left may have been removed as over, by a clock that is a little ahead.
const CLOCKS_APART_MS: u64 = 1000;

/// The fields that this instance knows, and that those `in_redis` lack or have in an older form. `has_hash` is whether
/// Redis has the hash at all. `losses` is how often Redis had lost data when the known fields were last current.
pub(super) async fn find(
    remote: &Remote,
    stored: &Stored,
    in_redis: &Fields,
    has_hash: bool,
    losses: u64,
    now: u64,
) -> Result<Fields, StoreError> {
    let mut lost = Fields::new();
    let mut missing = Fields::new();
    for (field, value) in &stored.known {
        let list = match in_redis.get(field) {
            // A field without a stamp was set by an older release, and may well be newer.
            Some(theirs) if stamp(theirs).is_some_and(|theirs| Some(theirs) < stamp(value)) => &mut lost,
            Some(_) => continue,
            None => match decode(field, value) {
                // A block stays stored until its end, even if it is lifted.
                Some(Entry::Block(block)) if block.ends_ms > now => &mut lost,
                // A cleared override is put back too, or an instance that has missed the clearing would revive it.
                Some(Entry::Quota(one)) if !one.is_forgotten(now.saturating_sub(KEPT_MS)) => &mut missing,
                _ => continue,
            },
        };
        list.insert(field.clone(), value.clone());
    }
    // Unless Redis has lost data, a missing override was cleared and then deleted while this instance was cut off.
    // Nothing deletes the whole hash, so its absence shows a loss even where no marker could be written.
    let has_lost_data = || !has_hash || stored.has_unsaved || remote.local_state.losses() > losses;
    if !missing.is_empty() && !has_lost_data() {
        remote.store.primary_for(&Key::global()).await?.check_for_loss().await?;
    }
    if has_lost_data() {
        lost.append(&mut missing);
    }
    Ok(lost)
}

/// `revived` are the lost fields that Redis has in an older form.
pub(super) async fn put_back(
    remote: &Remote,
    stored: &Stored,
    mut lost: Fields,
    revived: &[String],
    now: u64,
) -> Result<(), StoreError> {
    let soon = now + CLOCKS_APART_MS;
    lost.retain(|field, value| block(field, value).is_none_or(|block| block.ends_ms > soon));
    stored.put_back(&remote.store, &lost).await?;

    // An operator who lifts a block before it is back finds nothing in the hash, and leaves only a line in the log.
    remote.lifts.read().await?;
    let lift = |(field, value): (&String, &String)| {
        let block = block(field, value).filter(|block| !block.is_lifted)?;
        let lifted_at =
            remote.lifts.lifted_at(&block.limit, &block.key).filter(|at| Some(*at) > stamp(value))?;
        Some(encode_stamped(&Entry::Block(NamedBlock { is_lifted: true, ..block }), lifted_at))
    };
    stored.put_back(&remote.store, &lost.iter().filter_map(lift).collect()).await?;

    // The blocks on its counters have come back with a block that was lifted.
    let blocks = revived.iter().filter_map(|field| block(field, lost.get(field)?));
    for NamedBlock { limit, key, counters, .. } in blocks.filter(|block| block.is_lifted) {
        for quota in counters.into_iter().filter(|quota| !quota.is_unlimited()) {
            remote.request(Operation::Unblock, &Charge::new(&Limit::new(&limit, quota), &key)).await?;
        }
    }
    Ok(())
}

fn block(field: &str, value: &str) -> Option<NamedBlock> {
    match decode(field, value)? {
        Entry::Block(block) => Some(block),
        Entry::Quota(_) => None,
    }
}
