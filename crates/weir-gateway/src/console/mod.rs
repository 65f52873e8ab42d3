//! The console: a page that shows who is being refused, and the JSON API behind its buttons.
//!
//! `access` guards every request. The `pages` are HTML that a small script swaps in, and the `api` has the same facts and all
//! the changes. Both get what is known about one key from `key_status`.

mod access;
mod api;
mod error;
mod key_status;
mod pages;
mod settings;
mod state;

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use arc_swap::ArcSwap;
use axum::{Router, body::Body, extract::DefaultBodyLimit, middleware};
use http::{Request, Response};
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use tower::ServiceExt;

use self::state::{Current, Peer};
pub(crate) use self::{
    access::{Access, fresh_token},
    settings::Settings,
};
use crate::operator::Catalog;

const MAX_BODY_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Console {
    current: Arc<ArcSwap<(Arc<Catalog>, Access)>>,
    router: Router,
}

impl Console {
    pub(crate) fn new(catalog: Catalog, access: Access) -> Self {
        let router = Router::new()
            .nest("/api", api::routes())
            .merge(pages::routes())
            .fallback(error::no_route)
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(middleware::from_fn(access::guard));
        Self { current: Arc::new(ArcSwap::from_pointee((Arc::new(catalog), access))), router }
    }

    pub(crate) fn update(&self, catalog: Catalog, access: Access) {
        self.current.store(Arc::new((Arc::new(catalog), access)));
    }

    /// The service for one connection. Each request gets the rules and the token of the moment.
    pub(crate) fn service(
        &self,
        peer: SocketAddr,
    ) -> impl Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send> + use<>
    {
        let console = self.clone();
        service_fn(move |mut request: Request<Incoming>| {
            let (catalog, access) = &**console.current.load();
            request
                .extensions_mut()
                .insert(Current { catalog: catalog.clone(), is_read_only: access.is_read_only });
            request.extensions_mut().insert(access.clone());
            request.extensions_mut().insert(Peer(peer));
            console.router.clone().oneshot(request)
        })
    }
}
