//! The commands that change one key: `block`, `unblock`, `reset` and `override`.

use std::path::Path;

use tower_weir::{BoxError, internal};

use super::note::note;
use crate::{
    cli::Counter,
    operator::{Catalog, Change, Target, overrides, target::in_words, unblock},
};

/// Makes the `change` to the key that the command names, and waits until every instance follows it.
pub(crate) async fn run(
    counter: &Counter,
    change: impl AsyncFnOnce(&Target<'_>) -> Result<Change, BoxError>,
) -> Result<String, BoxError> {
    let catalog = Catalog::load(&counter.file)?;
    let target = Target::find(&catalog, &counter.named).await?;
    target.notes.iter().for_each(note);
    Ok(finish(change(&target).await?).await)
}

pub(crate) async fn clear_override(counter: &Counter) -> Result<String, BoxError> {
    let change = overrides::clear(&Catalog::load(&counter.file)?, &counter.named).await?;
    Ok(finish(change).await)
}

pub(crate) async fn unblock(counter: &Counter) -> Result<String, BoxError> {
    let change = unblock::apply(&Catalog::load(&counter.file)?, &counter.named).await?;
    Ok(finish(change).await)
}

async fn finish(change: Change) -> String {
    change.notes.iter().for_each(note);
    tokio::time::sleep(change.in_force_after).await;
    change.report
}

pub(crate) async fn list(file: &Path) -> Result<String, BoxError> {
    let limiter = Catalog::load(file)?.limiter()?;
    let live = limiter.overrides().await?;
    let mut blocks =
        Vec::from_iter(internal::named_blocks(&limiter).into_iter().map(|(limit, key, left)| {
            format!("{} {key}: blocked for {}\n", limit.escape_debug(), in_words(left))
        }));
    blocks.sort();
    let lines: String = live.iter().map(overrides::line).chain(blocks).collect();
    Ok(if lines.is_empty() { "there are no live overrides\n".to_owned() } else { lines })
}
