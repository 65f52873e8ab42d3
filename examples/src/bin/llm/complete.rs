//! A completion, which is metered while it streams.

use std::{convert::Infallible, time::Duration};

use axum::{Extension, body::Body, http::StatusCode};
use futures_util::stream;
use tower_weir::{Allowed, Reservation, Usage};

use crate::billing::Customer;

/// So many tokens are reserved at a time.
pub(crate) const STEP: u64 = 2;

struct Completion {
    words: std::vec::IntoIter<String>,
    sent: u64,
    reserved: u64,
    tokens: Reservation,
    customer: &'static str,
}

impl Completion {
    /// The stream ends early if the customer's tokens do.
    async fn next(mut self) -> Option<(Result<String, Infallible>, Self)> {
        let word = self.words.next()?;
        if self.sent == self.reserved {
            warn_at_80_percent(self.customer, &self.tokens.extend(STEP).await.ok()?);
            self.reserved += STEP;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.sent += 1;
        Some((Ok(word), self))
    }
}

/// However the stream ends, the customer pays for what was sent. If Redis is unavailable, that is kept and sent later.
impl Drop for Completion {
    fn drop(&mut self) {
        self.tokens.settle(self.sent);
    }
}

fn warn_at_80_percent<'a>(customer: &str, usages: impl IntoIterator<Item = &'a Usage>) {
    for usage in usages {
        if usage.limit().name() == "tokens" && usage.crossed(0.8) {
            tracing::warn!(customer, used = usage.used(), "80% of this period's tokens are used");
        }
    }
}

/// Echoes the prompt, one word for a token. The layer holds the stream's slot until the body ends.
pub(crate) async fn complete(
    allowed: Allowed,
    Extension(customer): Extension<Customer>,
    prompt: String,
) -> Result<Body, StatusCode> {
    if prompt.trim().is_empty() {
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    warn_at_80_percent(customer.name, allowed.usages());
    let words = Vec::from_iter(prompt.split_whitespace().map(|word| format!("{word}\n"))).into_iter();
    let completion = Completion {
        words,
        sent: 0,
        reserved: STEP,
        tokens: allowed.reservation("tokens"),
        customer: customer.name,
    };
    Ok(Body::from_stream(stream::unfold(completion, Completion::next)))
}
