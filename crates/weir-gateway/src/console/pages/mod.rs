//! The console's page. The `frame` has no data, and its script fetches the other screens into it with the token.
//!
//! All HTML is made by maud, which escapes every text. Keys are text that clients choose.

mod changes;
mod charts;
mod frame;
mod key;
mod overview;
mod parts;

use axum::{Router, routing::get};

pub(super) use self::frame::frame;

pub(super) fn routes() -> Router {
    Router::new()
        .route("/screens/overview", get(overview::screen))
        .route("/screens/key", get(key::screen))
        .route("/screens/changes", get(changes::screen))
}
