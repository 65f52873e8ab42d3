//! The counters that a command's LIMIT and KEY name.

use std::time::Duration;

use tower_weir::{
    BoxError, ChangeError, Key, Limit, Limiter, Quota, StoreError, StoreErrorKind, Usage, internal,
};

use super::{catalog::Catalog, note::note};
use crate::cli::Counter;

/// Instances ask for the live overrides twice a second. A command waits for that, so that what it reports is in force.
pub(super) const OVERRIDES_ARRIVE: Duration = Duration::from_secs(1);
/// An instance repeats Redis's denial for this long.
pub(super) const DENIALS_END: Duration = Duration::from_millis(100);

pub(super) struct Target {
    pub(super) catalog: Catalog,
    pub(super) limiter: Limiter,
    /// An address gives two if it could be either the key, or a client that sent none.
    pub(super) counters: Vec<(Limit, Key)>,
    /// Why the live overrides could not be read, though there are some.
    pub(super) unread: Option<StoreError>,
}

impl Target {
    pub(super) async fn find(counter: &Counter) -> Result<Self, BoxError> {
        let catalog = Catalog::load(&counter.file)?;
        let limit = catalog.limit(&counter.limit)?;
        let values = counter.values();
        let mut counters = match values[..] {
            [stored] if counter.stored => {
                let key = Key::from_stored(stored.trim())?;
                vec![(limit.with_quota(catalog.quota_of(&limit, &key)), key)]
            }
            _ if counter.stored => {
                return Err(
                    "--stored takes one KEY, such as id:acme; put a list's parentheses in quotes".into()
                );
            }
            _ => plain(&catalog, &counter.limit, &values)?,
        };
        let limiter = catalog.limiter()?;
        let mut unread = None;
        match limiter.overrides().await {
            Err(ChangeError::Store(error))
                if error.kind() == StoreErrorKind::Auth && limiter.ping().await.is_ok() =>
            {
                note(format_args!("any live override or block of the key is left out: {error}"));
                unread = Some(error);
            }
            Err(ChangeError::Store(error)) => return Err(error.into()),
            _ => {}
        }
        if catalog.has_unknown_plans(&limit) {
            note("a rate that the lookup gives this key is not known here, so the file's rate is used");
        }
        for (limit, key) in counters.iter_mut().filter(|(limit, _)| catalog.has_stored_plans(limit)) {
            *limit = catalog.with_plan(&limiter, limit, key).await?;
        }
        Ok(Self { catalog, limiter, counters, unread })
    }

    /// The time left of the block that an operator has put on `key`.
    pub(super) fn named_block(&self, limit: &Limit, key: &Key) -> Option<Duration> {
        let blocks = internal::named_blocks(&self.limiter);
        blocks
            .into_iter()
            .find(|(name, blocked, _)| name == limit.name() && blocked == key)
            .map(|(.., left)| left)
    }

    /// Fails if the limit sees no request of the key, so that a change would have no effect.
    pub(super) fn check_is_seen(&self, counter: &Counter) -> Result<(), String> {
        match self
            .counters
            .iter()
            .find_map(|(limit, key)| self.catalog.blind_to(limit, key, &counter.values()))
        {
            Some(reason) => Err(format!(
                "limit {:?} sees no request of this key, as {reason}; check the key, or change the file first",
                counter.limit
            )),
            None => Ok(()),
        }
    }
}

/// The counters of plain `values`. One that looks like something else is refused, as it would match nobody.
fn plain(catalog: &Catalog, name: &str, values: &[&str]) -> Result<Vec<(Limit, Key)>, BoxError> {
    let counters = catalog.counters(name, values);
    let Some(looks) = values.iter().find_map(|value| catalog.doubt(value)) else { return counters };
    let own_text = counters.ok().and_then(|counters| counters.into_iter().next());
    let own_text = own_text.map(|(_, key)| format!(". If that is the key's own text, give --stored '{key}'"));
    Err(format!(
        "KEY looks like {looks}; give one key's plain value, or add --stored to a key from `top` or the log{}",
        own_text.unwrap_or_default()
    )
    .into())
}

/// The error for the counts of a limit that is not in Redis.
pub(super) fn out_of_reach(limit: &Limit) -> BoxError {
    let name = limit.name();
    format!("limit {name:?} is counted in each gateway's memory, which this command cannot reach; it needs a shared scope")
        .into()
}

/// How a line about a counter starts.
pub(super) fn heading(usage: &Usage) -> String {
    let quota = Some(usage.limit().quota()).filter(|quota| !internal::is_uncapped(*quota));
    format!(
        "{} ({}) {}",
        usage.limit().name().escape_debug(),
        quota.unwrap_or(Quota::unlimited()),
        usage.key()
    )
}

pub(super) fn is_idle(usage: &Usage) -> bool {
    usage.used() == 0 && usage.credits_spent() == 0 && usage.blocked_for().is_none()
}

/// A time, rounded up to seconds.
pub(super) fn in_words(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs_f64(time.as_secs_f64().ceil())).to_string()
}
