//! Bounds the lookups that one address can cause with credentials that are not known to be good.
//!
//! Only a lookup that finds no plan counts, as many customers can share an address. Its result is not known in advance, so an
//! address also has few lookups in flight at once, and its others wait.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tower_weir::{Key, internal::NoPlan};

const MAX_ADDRESSES: usize = 10_000;
const MAX_IN_FLIGHT: usize = 10;
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Each wasted lookup fills the address's bucket with this much time, so ten a second are allowed.
const INTERVAL: Duration = Duration::from_millis(100);
const BUCKET_SIZE: Duration = Duration::from_millis(900);

pub(super) struct Guesses(Cache<Key, Arc<Address>>);

struct Address {
    in_flight: Semaphore,
    /// When the bucket will be empty, and the refusal for as long as it is full.
    bucket: Mutex<(Instant, NoPlan)>,
}

impl Guesses {
    pub(super) fn new() -> Self {
        Self(Cache::new(MAX_ADDRESSES))
    }

    /// Runs the `lookup`, unless the `address` has wasted too many.
    pub(super) async fn guard<T>(
        &self,
        address: &Key,
        lookup: impl Future<Output = Result<T, NoPlan>>,
    ) -> Result<T, NoPlan> {
        let Ok(address) =
            self.0.get_or_insert_with(address, || Ok::<_, Infallible>(Arc::new(Address::new())));
        address.check()?;
        let Ok(_permit) = timeout(MAX_WAIT, address.in_flight.acquire()).await else {
            return Err(NoPlan::Unavailable);
        };
        address.check()?;
        lookup.await.inspect_err(|cause| address.count(*cause))
    }
}

impl Address {
    fn new() -> Self {
        Self {
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            bucket: Mutex::new((Instant::now(), NoPlan::TooManyGuesses)),
        }
    }

    fn check(&self) -> Result<(), NoPlan> {
        let (empty_at, refusal) = *self.bucket.lock();
        if empty_at > Instant::now() + BUCKET_SIZE { Err(refusal) } else { Ok(()) }
    }

    fn count(&self, cause: NoPlan) {
        // While the service is failing, it is not the client that is at fault.
        let refusal = if cause == NoPlan::Invalid { NoPlan::TooManyGuesses } else { cause };
        let mut bucket = self.bucket.lock();
        *bucket = (bucket.0.max(Instant::now()) + INTERVAL, refusal);
    }
}
