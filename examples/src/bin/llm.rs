//! A cost that is known only afterwards: the layer reserves an estimate, and the handler settles the
//! real number of tokens when its stream ends.

use std::convert::Infallible;

use axum::{Extension, Router, body::Body, routing::post};
use futures_util::stream;
use tower_weir::{Allowed, BoxError, Quota, RateLimitLayer, Rule, Rules};

const MAX_TOKENS: usize = 400;

/// Echoes the prompt, one word for a token. If the client hangs up early, the estimate stands.
async fn complete(Extension(allowed): Extension<Allowed>, prompt: String) -> Body {
    let words: Vec<String> =
        prompt.split_whitespace().take(MAX_TOKENS).map(|word| format!("{word}\n")).collect();
    let (mut words, mut sent) = (words.into_iter(), 0);
    Body::from_stream(stream::iter(std::iter::from_fn(move || {
        let word = words.next();
        match word {
            Some(_) => sent += 1,
            None => allowed.reservation("tokens").settle(sent),
        }
        word.map(Ok::<_, Infallible>)
    })))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let rules = Rules::builder()
        .rule(Rule::new("requests", Quota::per_minute(1000)))
        .rule(Rule::new("tokens", Quota::per_hour(1000)).cost(MAX_TOKENS as u64))
        .build()?;
    let app =
        Router::new().route("/complete", post(complete)).layer(RateLimitLayer::new(limiter.clone(), rules));
    weir_examples::serve(app, &limiter, "curl -i -d 'one two three' http://ADDRESS/complete").await
}
