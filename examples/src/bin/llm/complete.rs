//! A completion, which is metered while it streams.

use std::{convert::Infallible, time::Duration};

use axum::{body::Body, http::StatusCode};
use futures_util::stream;
use tower_weir::{Allowed, Reservation};

/// So many tokens are reserved at a time.
pub(crate) const STEP: u64 = 2;

struct Completion {
    words: std::vec::IntoIter<String>,
    sent: u64,
    reserved: u64,
    tokens: Reservation,
}

impl Completion {
    /// The stream ends early if the organisation's tokens do, or the user's.
    async fn next(mut self) -> Option<(Result<String, Infallible>, Self)> {
        let word = self.words.next()?;
        if self.sent == self.reserved {
            self.tokens.extend(STEP).await.ok()?;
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

/// Echoes the prompt, one word for a token. The layer holds the stream's slot until the body ends.
pub(crate) async fn complete(allowed: Allowed, prompt: String) -> Result<Body, StatusCode> {
    if prompt.trim().is_empty() {
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    let words = Vec::from_iter(prompt.split_whitespace().map(|word| format!("{word}\n"))).into_iter();
    let completion = Completion {
        words,
        sent: 0,
        reserved: STEP,
        tokens: allowed.reservations(["tokens", "user-tokens"]),
    };
    Ok(Body::from_stream(stream::unfold(completion, Completion::next)))
}
