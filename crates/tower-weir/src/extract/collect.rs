//! The bodies of the application's own error responses.

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;

use super::lookup::BoxError;

/// Reads a body whole, because the layer's response can carry only the inner service's body, or bytes.
pub(crate) async fn collect(body: impl Body<Error: Into<BoxError>>) -> Bytes {
    match body.collect().await {
        Ok(collected) => collected.to_bytes(),
        Err(error) => {
            tracing::warn!(error = %error.into(), "the body of a rejection failed, so it is sent without one");
            Bytes::new()
        }
    }
}
