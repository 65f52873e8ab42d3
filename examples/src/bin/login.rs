//! Login protection. The account is in the body, so the handler calls the limiter itself.

use std::time::Duration;

use axum::{Form, Router, extract::State, http::StatusCode, routing::post};
use tower_weir::{BoxError, ClientAddress, Denied, FailurePolicy, Key, Limit, Limiter, RateLimitLayer, Rule};

#[derive(serde::Deserialize)]
struct Login {
    account: String,
    password: String,
}

async fn login(
    State((limiter, attempts)): State<(Limiter, Limit)>,
    ClientAddress(ip): ClientAddress,
    Form(form): Form<Login>,
) -> Result<StatusCode, Denied> {
    // With the account alone, a stranger could lock its owner out.
    // People type passwords as accounts too, so only its hash is kept.
    let key = Key::tuple([Key::secret(form.account.to_lowercase()), Key::ip(ip)]);

    // Charging before the check means that parallel guesses cannot all pass.
    let attempt = limiter.reserve(&attempts, &key, 1).await?;
    if form.password != "correct horse" {
        return Ok(StatusCode::UNAUTHORIZED);
    }
    attempt.refund();
    Ok(StatusCode::NO_CONTENT)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let attempts = Limit::new("login", "5/15min".parse()?)
        .on_failure(FailurePolicy::Closed)
        .block_for(Duration::from_secs(3600))?;
    // The same in the layer, against one address that tries many accounts.
    let failures = Rule::new("login-ip", "50/h".parse()?).count_statuses([StatusCode::UNAUTHORIZED]);

    let app = Router::new()
        .route("/login", post(login))
        .layer(RateLimitLayer::new(limiter.clone(), failures))
        .with_state((limiter.clone(), attempts));
    weir_examples::serve(app, &limiter, "curl -i -d 'account=alice&password=guess' http://ADDRESS/login")
        .await
}
