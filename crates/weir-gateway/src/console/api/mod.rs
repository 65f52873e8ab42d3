//! The JSON API under `/api`.

mod changes;
mod input;
mod reading;
mod usage;

use axum::{
    Router,
    routing::{get, post},
};

pub(super) use self::input::{Since, StoredKey};

pub(super) fn routes() -> Router {
    Router::new()
        .route("/refused", get(reading::refused))
        .route("/activity", get(reading::activity))
        .route("/limits", get(reading::limits))
        .route("/limits/{name}/usage", get(usage::read).post(usage::record))
        .route("/find", post(reading::find))
        .route("/key", get(reading::key))
        .route("/overrides", get(reading::overrides))
        .route("/block", post(changes::block))
        .route("/unblock", post(changes::unblock))
        .route("/reset", post(changes::reset))
        .route("/override", post(changes::set_override))
        .route("/clear-override", post(changes::clear_override))
}
