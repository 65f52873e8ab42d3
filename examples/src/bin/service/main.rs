//! A service as a team would write it: quotas from its own settings, a user from its own extractor, a limit
//! inside a handler with its own JSON error, a login that is reset on success, and a `/usage` route.

mod auth;
#[cfg(test)]
mod tests;

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::json;
use tower_weir::{
    BoxError, ClientAddress, Denied, Key, KeyBy, Limit, Limiter, Quota, RateLimitLayer, Rejection, Rule,
    Usage,
};

use self::auth::{Accounts, Login, User};

#[derive(Deserialize)]
struct Settings {
    api: Quota,
    login: Quota,
    exports: Quota,
}

#[derive(Clone)]
struct App {
    accounts: Accounts,
    limiter: Limiter,
    api: RateLimitLayer,
    logins: Limit,
    exports: Limit,
}

fn app(limiter: Limiter, settings: &Settings) -> Router {
    let accounts = Accounts::with_samples();
    let by_user = KeyBy::extractor(accounts.clone(), |user: &User| Key::id(&user.name));
    let api = RateLimitLayer::new(limiter.clone(), Rule::new("api", settings.api).key(by_user))
        .on_rejected(|rejection, _| (rejection.status(), Json(json!({ "error": rejection.to_string() }))));
    let (logins, exports) = (Limit::new("login", settings.login), Limit::new("exports", settings.exports));

    Router::new()
        .route("/export", post(export))
        .route("/usage", get(usage))
        // The layer covers the routes above it.
        .route_layer(api.clone())
        .route("/login", post(login))
        .with_state(App { accounts, limiter, api, logins, exports })
}

async fn export(
    State(app): State<App>,
    Extension(user): Extension<User>,
) -> Result<impl IntoResponse, ApiError> {
    let allowed = app.limiter.check(&app.exports, &Key::id(&user.name)).await?;
    Ok((allowed, Json(json!({ "export": format!("{}.csv", user.name) }))))
}

async fn usage(State(app): State<App>, request: Parts) -> Result<Json<Vec<Usage>>, Rejection> {
    Ok(Json(app.api.peek(&request).await?))
}

async fn login(
    State(app): State<App>,
    ClientAddress(ip): ClientAddress,
    Json(login): Json<Login>,
) -> Result<impl IntoResponse, ApiError> {
    // With the name alone, a stranger could lock its owner out.
    let key = Key::tuple([Key::id(&login.name), Key::ip(ip)]);
    app.limiter.check(&app.logins, &key).await?;
    let token = app.accounts.log_in(&login).ok_or(ApiError::WrongPassword)?;
    // The limiter logs a failure here, and it is no reason to refuse a right password.
    let _ = app.limiter.reset(&app.logins, &key).await;
    Ok(Json(json!({ "token": token })))
}

enum ApiError {
    WrongPassword,
    Limited(Denied),
}

impl From<Denied> for ApiError {
    fn from(denied: Denied) -> Self {
        Self::Limited(denied)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        match self {
            Self::WrongPassword => {
                (StatusCode::UNAUTHORIZED, Json(json!({ "error": "wrong password" }))).into_response()
            }
            Self::Limited(denied) => {
                let error = Json(json!({ "error": denied.to_string() }));
                (denied.status(), denied, error).into_response()
            }
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (limiter, settings) = (weir_examples::limiter()?, toml::from_str(include_str!("settings.toml"))?);
    let try_this = "curl -i -X POST -H 'authorization: Bearer alice-token' http://ADDRESS/export";
    weir_examples::serve(app(limiter.clone(), &settings), &limiter, try_this).await
}
