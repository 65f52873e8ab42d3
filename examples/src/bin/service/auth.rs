//! The service's own accounts. Nothing here knows about rate limits.

use std::sync::Arc;

use axum::{
    Json,
    extract::FromRequestParts,
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
};
use serde::Deserialize;
use serde_json::{Value, json};

/// Stands in for a database.
#[derive(Clone)]
pub(crate) struct Accounts(Arc<[Account]>);

struct Account {
    name: &'static str,
    password: &'static str,
    token: &'static str,
}

#[derive(Deserialize)]
pub(crate) struct Login {
    pub(crate) name: String,
    password: String,
}

impl Accounts {
    pub(crate) fn with_samples() -> Self {
        Self(Arc::new([
            Account { name: "alice", password: "correct horse", token: "alice-token" },
            Account { name: "bob", password: "battery staple", token: "bob-token" },
        ]))
    }

    pub(crate) fn log_in(&self, login: &Login) -> Option<&'static str> {
        let account = self.0.iter().find(|account| account.name == login.name)?;
        (account.password == login.password).then_some(account.token)
    }
}

#[derive(Clone)]
pub(crate) struct User {
    pub(crate) name: String,
}

impl FromRequestParts<Accounts> for User {
    type Rejection = (StatusCode, Json<Value>);

    async fn from_request_parts(request: &mut Parts, accounts: &Accounts) -> Result<Self, Self::Rejection> {
        let token =
            request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        match accounts.0.iter().find(|account| Some(account.token) == token) {
            Some(account) => Ok(Self { name: account.name.to_owned() }),
            None => Err((StatusCode::UNAUTHORIZED, Json(json!({ "error": "unknown token" })))),
        }
    }
}
