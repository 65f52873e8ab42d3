//! Keeps a restart from giving a billing period another kind of key, which would refill every customer's quota and credits.

use futures_util::future::join_all;
use tower_weir::{BoxError, Key, Limit, Limiter, Rules, internal};

const NOTE: &str = "keyform";

/// Compares each form with the one that Redis has, and stores it. A Redis that is unavailable must not stop the start, and the
/// limiter reports it.
pub(super) async fn check(limiter: &Limiter, rules: &Rules) -> Result<(), BoxError> {
    let check_one = async |(limit, form): (&Limit, String)| {
        let Ok(stored) = internal::read_note(limiter, NOTE, limit, &Key::global()).await else {
            return Ok(());
        };
        if let Some(stored) = stored.filter(|stored| *stored != form) {
            return Err(format!(
                "limit {:?} is a billing period whose keys are of the kind {stored:?}, and keys of the kind {form:?} would \
                 refill every customer's quota and credits; put the key back, or rename the limit to start afresh",
                limit.name()
            ));
        }
        let _ = internal::write_note(limiter, NOTE, limit, &Key::global(), &form).await;
        Ok(())
    };
    let results = join_all(internal::billing_key_forms(rules).map(check_one)).await;
    Ok(results.into_iter().collect::<Result<(), String>>()?)
}
