//! The counters that a limit's name and a key stand for.

use std::time::Duration;

use tower_weir::{
    BoxError, ChangeError, Key, Limit, Limiter, Quota, StoreError, StoreErrorKind, Usage, internal,
};

use super::catalog::Catalog;
use crate::plans::StoredPlan;

/// Instances ask for the live overrides twice a second. A command waits for that, so that what it reports is in force.
pub(crate) const OVERRIDES_ARRIVE: Duration = Duration::from_secs(1);
/// An instance repeats Redis's denial for this long.
pub(crate) const DENIALS_END: Duration = Duration::from_millis(100);

/// A limit and a key, as a person names them.
#[derive(clap::Args)]
pub(crate) struct Named {
    /// The limit's name
    pub(crate) limit: String,
    /// The plain value, such as an IP address or an API key: one for each part of a list of keys, and
    /// none for `global`
    pub(crate) key: Vec<String>,
    /// Take KEY as `top` and the log show it, such as id:acme
    #[arg(long)]
    pub(crate) stored: bool,
}

impl Named {
    pub(crate) fn values(&self) -> Vec<&str> {
        self.key.iter().map(String::as_str).collect()
    }

    /// The key, and a limit that has only the name, if the key is given as it is stored. A block or an override can outlive its
    /// limit, whose name the file then no longer knows.
    pub(crate) fn by_name_alone(&self) -> Result<Option<(Limit, Key)>, BoxError> {
        let ([stored], true) = (&self.key[..], self.stored) else { return Ok(None) };
        Ok(Some((Limit::new(&self.limit, Quota::unlimited()), Key::from_stored(stored.trim())?)))
    }
}

/// A change that has been made.
#[derive(Default)]
pub(crate) struct Change {
    /// A line for each counter.
    pub(crate) report: String,
    /// What the operator should know besides.
    pub(crate) notes: Vec<String>,
    /// How long it can take until every instance follows it.
    pub(crate) in_force_after: Duration,
}

pub(crate) struct Target<'a> {
    pub(crate) catalog: &'a Catalog,
    pub(crate) named: &'a Named,
    pub(crate) limiter: Limiter,
    /// What could not be found out about the key.
    pub(crate) notes: Vec<String>,
    /// An address gives two if it could be either the key, or a client that sent none.
    pub(crate) counters: Vec<(Limit, Key)>,
    /// Why the live overrides could not be read, though there are some.
    pub(crate) unread: Option<StoreError>,
}

impl<'a> Target<'a> {
    pub(crate) async fn find(catalog: &'a Catalog, named: &'a Named) -> Result<Self, BoxError> {
        let limit = catalog.limit(&named.limit)?;
        let values = named.values();
        let mut counters = match values[..] {
            [stored] if named.stored => {
                let key = Key::from_stored(stored.trim())?;
                vec![(limit.with_quota(catalog.quota_of(&limit, &key)), key)]
            }
            _ if named.stored => {
                return Err(
                    "--stored takes one KEY, such as id:acme; put a list's parentheses in quotes".into()
                );
            }
            _ => plain(catalog, &named.limit, &values)?,
        };
        let limiter = catalog.limiter()?;
        let mut unread = None;
        let mut notes = Vec::new();
        match limiter.overrides().await {
            Err(ChangeError::Store(error))
                if error.kind() == StoreErrorKind::Auth && limiter.ping().await.is_ok() =>
            {
                notes.push(format!("any live override or block of the key is left out: {error}"));
                unread = Some(error);
            }
            Err(ChangeError::Store(error)) => return Err(error.into()),
            _ => {}
        }
        if catalog.has_unknown_plans(&limit) {
            notes.push(
                "a rate that the lookup gives this key is not known here, so the file's rate is used"
                    .to_owned(),
            );
        }
        for (limit, key) in counters.iter_mut().filter(|(limit, _)| catalog.has_stored_plans(limit)) {
            // On call one often has a customer's API key at hand. Taken as an id, it would match nobody and be stored in clear.
            if let ([value], false) = (&values[..], named.stored)
                && StoredPlan::read(&limiter, limit, key).await?.is_none()
            {
                let mut keys = catalog.customer_keys(value).await.into_iter();
                if let Some((_, customer)) = keys.find(|(other, _)| other.name() == limit.name()) {
                    *key = customer;
                }
            }
            *limit = catalog.with_plan(&limiter, limit, key).await?;
        }
        Ok(Self { catalog, named, limiter, notes, counters, unread })
    }

    /// The time left of the block that an operator has put on `key`.
    pub(crate) fn named_block(&self, limit: &Limit, key: &Key) -> Option<Duration> {
        let blocks = internal::named_blocks(&self.limiter);
        blocks
            .into_iter()
            .find(|(name, blocked, _)| name == limit.name() && blocked == key)
            .map(|(.., left)| left)
    }

    /// Fails if the limit sees no request of the key, so that a change would have no effect.
    pub(crate) fn check_is_seen(&self) -> Result<(), String> {
        match self
            .counters
            .iter()
            .find_map(|(limit, key)| self.catalog.blind_to(limit, key, &self.named.values()))
        {
            Some(reason) => Err(format!(
                "limit {:?} sees no request of this key, as {reason}; check the key, or change the file first",
                self.named.limit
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
        "KEY looks like {looks}; give one key's plain value, or add --stored (in the API, `stored`) to a key from `top` or the log{}",
        own_text.unwrap_or_default()
    )
    .into())
}

/// The error for the counts of a limit that is not in Redis.
pub(crate) fn out_of_reach(limit: &Limit) -> BoxError {
    let name = limit.name();
    format!("limit {name:?} is counted in each gateway's memory, which this command cannot reach; it needs a shared scope")
        .into()
}

/// How a line about a counter starts.
pub(crate) fn heading(usage: &Usage) -> String {
    let quota = Some(usage.limit().quota()).filter(|quota| !internal::is_uncapped(*quota));
    format!(
        "{} ({}) {}",
        usage.limit().name().escape_debug(),
        quota.unwrap_or(Quota::unlimited()),
        usage.key()
    )
}

pub(crate) fn is_idle(usage: &Usage) -> bool {
    usage.used() == 0 && usage.credits_spent() == 0 && usage.blocked_for().is_none()
}

/// A time, rounded up to seconds.
pub(crate) fn in_words(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs_f64(time.as_secs_f64().ceil())).to_string()
}
