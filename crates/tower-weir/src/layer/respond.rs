//! The last step: the inner service's response with our headers, or a rejection.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER},
};

use super::{
    body::ResponseBody,
    grpc::Protocol,
    headers::{self, Report},
    refunds::Refunds,
    rejection::{self, Rejection},
};
use crate::{
    clock::Clock,
    limiter::{Allowed, Denied},
    rules::{Counting, HeaderStyle, Styles},
};

pub(super) type OnDenied = Arc<dyn Fn(&Denied) -> Response<Bytes> + Send + Sync>;

/// Marks a response that a handler made from a [`Denied`], until a layer has rendered it.
#[derive(Clone)]
#[cfg_attr(not(feature = "axum"), allow(dead_code))]
pub(super) struct Unrendered;

pub(super) struct Responder {
    pub(super) on_denied: Option<OnDenied>,
    pub(super) clock: Clock,
    pub(super) styles: Styles,
    pub(super) protocol: Protocol,
    /// The request's limits that count only some statuses.
    pub(super) counting: Vec<Counting>,
}

impl Responder {
    pub(super) fn finish<B>(
        &mut self,
        response: Response<B>,
        allowed: &Allowed,
    ) -> Response<ResponseBody<B>> {
        let mut response = response.map(ResponseBody::inner);
        if !self.counting.is_empty() {
            let refunds = Refunds { allowed: allowed.clone(), counting: std::mem::take(&mut self.counting) };
            match self.protocol.status_of(&response) {
                Some(status) => refunds.apply(status),
                None => response.body_mut().refund_at_trailers(refunds),
            }
        }
        let denied = response.extensions().get::<Denied>().cloned();
        if let Some(denied) = &denied
            && response.extensions_mut().remove::<Unrendered>().is_some()
        {
            response = self.render_again(response, denied);
        }
        self.report(&mut response, allowed.usages(), denied.as_ref());
        response
    }

    pub(super) fn reject(&self, rejection: &Rejection) -> Response<Bytes> {
        let denied = match rejection {
            Rejection::Denied(denied) => denied,
            Rejection::Key(error) => return rejection::for_key_error(error, &self.protocol),
        };
        let mut response = match (&self.on_denied, &self.protocol) {
            (Some(custom), Protocol::Http) => custom(denied),
            (_, protocol) => rejection::for_denied(denied, protocol),
        };
        headers::retry_after(response.headers_mut(), denied);
        self.report(&mut response, denied.usages(), Some(denied));
        // Enclosing layers, ours and others, can see what happened.
        response.extensions_mut().insert(denied.clone());
        response
    }

    /// Renders a handler's denial as our own, keeping what was added to it on the way here.
    fn render_again<B>(
        &self,
        response: Response<ResponseBody<B>>,
        denied: &Denied,
    ) -> Response<ResponseBody<B>> {
        let (mut old, _) = response.into_parts();
        for name in
            [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING, RETRY_AFTER].into_iter().chain(headers::DRAFT_6)
        {
            old.headers.remove(name);
        }
        let (new, body) = self.reject(&Rejection::Denied(denied.clone())).map(ResponseBody::own).into_parts();
        old.status = new.status;
        old.headers.extend(new.headers);
        old.extensions.extend(new.extensions);
        Response::from_parts(old, body)
    }

    fn report<'a, B>(
        &'a self,
        response: &mut Response<B>,
        usages: impl headers::Usages<'a>,
        denied: Option<&'a Denied>,
    ) {
        let mut styles = self.styles;
        // In draft 12, a client must not take a redirect's quota for that of its target.
        if response.status().is_redirection() && styles.draft == Some(HeaderStyle::Draft12) {
            styles.draft = None;
        }
        headers::write(&Report { usages, denied, clock: &self.clock }, response.headers_mut(), styles);
    }
}
