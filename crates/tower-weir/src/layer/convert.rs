//! Lets a handler return a [`Denied`](crate::Denied) with `?`.

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for crate::limiter::Denied {
    fn into_response(self) -> axum::response::Response {
        use super::{headers, rejection, respond::Unrendered};

        let mut response = rejection::denial(&self, &rejection::Protocol::Http);
        headers::retry_after(response.headers_mut(), &self);
        let report = headers::Report { usages: self.usages(), denied: Some(&self) };
        report.write(response.headers_mut(), crate::rules::Styles::default(), || 0);
        response.extensions_mut().insert(self.clone());
        response.extensions_mut().insert(Unrendered);
        response.map(Into::into)
    }
}

/// RESOURCE_EXHAUSTED or UNAVAILABLE, with `grpc-retry-pushback-ms`.
#[cfg(feature = "tonic")]
impl From<crate::limiter::Denied> for tonic::Status {
    fn from(denied: crate::limiter::Denied) -> Self {
        let mut status = Self::new(denied.grpc_code().into(), denied.to_string());
        status.metadata_mut().insert(super::rejection::PUSHBACK, denied.pushback_ms().into());
        status
    }
}
