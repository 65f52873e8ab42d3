//! The counters that a command's LIMIT and KEY name.

use tower_weir::{BoxError, ChangeError, Key, Limit, Limiter, Usage, internal};

use super::{catalog::Catalog, note::note};
use crate::cli::Counter;

pub(super) struct Target {
    pub(super) limiter: Limiter,
    /// An address gives two if it could be either the key, or a client that sent none.
    pub(super) counters: Vec<(Limit, Key)>,
}

impl Target {
    pub(super) async fn find(counter: &Counter) -> Result<Self, BoxError> {
        let catalog = Catalog::load(&counter.file)?;
        let (limit, values) =
            (catalog.limit(&counter.limit)?, Vec::from_iter(counter.key.iter().map(String::as_str)));
        let counters = match values[..] {
            [stored] if counter.stored => {
                let key = Key::from_stored(stored.trim())?;
                vec![(limit.with_quota(catalog.quota_of(&limit, &key)), key)]
            }
            _ if counter.stored => {
                return Err(
                    "--stored takes one KEY, such as id:acme; put a list's parentheses in quotes".into()
                );
            }
            _ => {
                if matches!(values[..], [value] if Key::from_stored(value).is_ok()) {
                    note("KEY looks like one that `top` or the log shows; if it is, add --stored");
                }
                if values.iter().any(|value| value.starts_with("--")) {
                    note("a KEY starts with `--`, and is no flag of this command; is it a mistyped one?");
                }
                catalog.counters(&counter.limit, &values)?
            }
        };
        let limiter = catalog.limiter()?;
        load_overrides(&limiter).await?;
        Ok(Self { limiter, counters })
    }

    /// For the commands that work on counts, which must be in Redis.
    pub(super) async fn shared(counter: &Counter) -> Result<Self, BoxError> {
        let target = Self::find(counter).await?;
        if target.counters.iter().any(|(limit, _)| internal::is_per_instance(limit)) {
            let name = &counter.limit;
            return Err(format!("limit {name:?} is counted in each gateway's memory, which this command cannot reach; it needs a shared scope").into());
        }
        Ok(target)
    }
}

/// How a line about a counter starts.
pub(super) fn heading(usage: &Usage) -> String {
    format!("{} ({}) {}", usage.limit().name().escape_debug(), usage.limit().quota(), usage.key())
}

pub(super) fn is_idle(usage: &Usage) -> bool {
    usage.used() == 0 && usage.blocked_for().is_none()
}

/// Reads the live overrides, if the file has them on.
async fn load_overrides(limiter: &Limiter) -> Result<(), ChangeError> {
    match limiter.overrides().await {
        Ok(_) | Err(ChangeError::Invalid(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
