//! Decisions in tonic's responses and statuses.

use std::{error::Error, sync::Arc};

use http::{Extensions, HeaderMap, Response};
use tonic::{Status, metadata::MetadataMap};

use super::{
    grpc,
    headers::DRAFT_6,
    reported::{AnyResponse, sealed},
};
use crate::limiter::Denied;

/// RESOURCE_EXHAUSTED or UNAVAILABLE, with `grpc-retry-pushback-ms` and the quota headers.
impl From<Denied> for Status {
    fn from(denied: Denied) -> Self {
        let mut response = Response::new(());
        denied.add_to(&mut response);
        let mut headers = response.into_parts().0.headers;
        headers.insert(grpc::PUSHBACK, grpc::pushback_ms(&denied, None).into());
        let code = grpc::code(denied.status()).into();
        let mut status = Self::with_metadata(code, denied.to_string(), MetadataMap::from_headers(headers));
        status.set_source(Arc::new(denied));
        status
    }
}

/// A status has no extensions, so its denial travels as its source. This puts that where the layer looks.
pub(super) fn recover_denial<B>(response: &mut Response<B>) {
    let Some(status) = response.extensions().get::<Status>() else { return };
    let Some(denied) = status.source().and_then(|source| source.downcast_ref::<Denied>()).cloned() else {
        return;
    };
    // A layer within this one may have done so already.
    if response.extensions().get::<Denied>().is_none() {
        for name in DRAFT_6 {
            response.headers_mut().remove(name);
        }
        denied.add_to(response);
    }
}

impl<T> AnyResponse for tonic::Response<T> {}

impl<T> sealed::Parts for tonic::Response<T> {
    fn headers(&mut self) -> &mut HeaderMap {
        self.metadata_mut().as_mut()
    }

    fn extensions(&mut self) -> &mut Extensions {
        self.extensions_mut()
    }
}
