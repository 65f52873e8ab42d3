//! The last step: the inner service's response with our headers, or a rejection.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::MaybeDone;
use http::{
    HeaderMap, HeaderValue, Response,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ORIGIN, RETRY_AFTER, VARY,
    },
    request::Parts,
    response,
};

use super::{
    admit::Pass,
    body::{Refunds, ResponseBody},
    grpc::{self, Protocol},
    headers::{self, Report},
    hooks::{Hooks, OwnBody},
    rejection::{Rejection, quota_exceeded, quota_exceeded_json},
    reported::Reported,
};
use crate::{
    limiter::Denied,
    model::Clock,
    rules::{HeaderStyle, Presentation, Styles},
};

pub(super) struct Responder {
    pub(super) hooks: Option<Arc<Hooks>>,
    pub(super) clock: Clock,
    pub(super) styles: Styles,
    pub(super) protocol: Protocol,
    pub(super) presented: Option<Box<Presented>>,
    /// A copy of the request's head, made only for a hook that may need it.
    pub(super) request: Option<Box<Parts>>,
}

pub(super) enum Finished<B> {
    Inner(Response<ResponseBody<B>>),
    Own(Response<OwnBody>),
}

impl Responder {
    /// Called when the request goes to the inner service, which may answer with a denial of its own.
    pub(super) fn remember(&mut self, request: &Parts) {
        if self.hooks.as_ref().is_some_and(|hooks| hooks.on_rejected.is_some()) {
            self.request = Some(Box::new(request.clone()));
        }
    }

    pub(super) fn finish<B>(&self, mut response: Response<ResponseBody<B>>, pass: &mut Pass) -> Finished<B> {
        let allowed = &pass.allowed;
        if allowed.may_hold_slots() {
            response.body_mut().hold(allowed.clone());
        }
        if !pass.counting.is_empty() {
            let refunds = Refunds { allowed: allowed.clone(), counting: std::mem::take(&mut pass.counting) };
            match self.protocol.status_of(&response) {
                Some(status) => refunds.apply(status),
                None => response.body_mut().refund_at_trailers(refunds),
            }
        }
        if response.extensions().is_empty() {
            self.report(&mut response, allowed.usages(), None);
            return Finished::Inner(response);
        }

        #[cfg(feature = "tonic")]
        super::with_tonic::recover_denial(&mut response);
        let reported = Reported::take(&mut response).unwrap_or_default();
        let usages = allowed.usages().chain(&reported.usages);
        match response.extensions().get::<Denied>().cloned() {
            Some(denied) if reported.is_bare => {
                let mut response = self.render_again(response.into_parts().0, &denied);
                self.report(&mut response, usages, Some(&denied));
                Finished::Own(response)
            }
            denied => {
                self.report(&mut response, usages, denied.as_ref());
                Finished::Inner(response)
            }
        }
    }

    pub(super) fn reject(&self, rejection: &Rejection, request: &Parts) -> Response<OwnBody> {
        if let Some(response) = rejection.denied().and_then(|denied| self.usual_denial(denied)) {
            return response;
        }
        let mut response = self.render(rejection, Some(request));
        if let Some(denied) = rejection.denied() {
            self.report(&mut response, denied.usages(), Some(denied));
        }
        response
    }

    /// The whole response to a denial, if the settings are the defaults and one rate has denied the request.
    fn usual_denial(&self, denied: &Denied) -> Option<Response<OwnBody>> {
        let has_defaults = self.hooks.is_none()
            && self.presented.is_none()
            && matches!(self.protocol, Protocol::Http)
            && matches!(self.styles, Styles { draft: Some(HeaderStyle::Draft6), x_ratelimit: false });
        if !has_defaults {
            return None;
        }
        let headers = headers::of_usual_denial(denied, &self.clock)?;
        let mut response =
            Response::new(MaybeDone::Done(quota_exceeded_json(denied, denied.status()).into()));
        *response.status_mut() = denied.status();
        *response.headers_mut() = headers;
        response.extensions_mut().insert(denied.clone());
        Some(response)
    }

    /// The response to a rejection, without quota headers.
    fn render(&self, rejection: &Rejection, request: Option<&Parts>) -> Response<OwnBody> {
        let hooks = self.hooks.as_ref().filter(|_| matches!(self.protocol, Protocol::Http));
        let mut response = match hooks.and_then(|hooks| hooks.render(rejection, request)) {
            Some(mut response) => {
                // A hook may have added the denial to its response as a handler would, in the default style.
                Reported::take(&mut response);
                response
            }
            None => {
                let presented = self.presented.as_ref().filter(|_| matches!(self.protocol, Protocol::Http));
                let own = presented
                    .zip(rejection.denied())
                    .and_then(|(presented, denied)| presented.denial(denied));
                own.unwrap_or_else(|| rejection.render(&self.protocol)).map(MaybeDone::Done)
            }
        };
        if let Some(presented) = &self.presented {
            presented.allow(response.headers_mut());
        }
        if let Some(denied) = rejection.denied() {
            headers::retry_after(response.headers_mut(), denied);
            // Enclosing layers, ours and others, can see what happened.
            response.extensions_mut().insert(denied.clone());
        }
        response
    }

    /// Renders a handler's denial as our own, keeping what was added to it on the way here.
    fn render_again(&self, mut old: response::Parts, denied: &Denied) -> Response<OwnBody> {
        for name in [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING, RETRY_AFTER] {
            old.headers.remove(name);
        }
        let (new, body) = self.render(&denied.clone().into(), self.request.as_deref()).into_parts();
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
        if let (Protocol::Grpc(call), Some(denied)) = (&self.protocol, denied) {
            response.headers_mut().insert(grpc::PUSHBACK, grpc::pushback_ms(denied, call.timeout).into());
        }
        if let Some(presented) = &self.presented {
            presented.expose(response.headers_mut());
        }
        let mut styles = self.styles;
        // In draft 12, a client must not take a redirect's quota for that of its target.
        if response.status().is_redirection() && styles.draft == Some(HeaderStyle::Draft12) {
            styles.draft = None;
        }
        headers::write(&Report { usages, denied, clock: &self.clock }, response.headers_mut(), styles);
    }
}

/// The rules' presentation, for one request.
pub(super) struct Presented {
    presentation: Arc<Presentation>,
    /// The entry of the list that the request's origin matches.
    origin: Option<HeaderValue>,
}

impl Presented {
    pub(super) fn new(presentation: &Arc<Presentation>, request: &Parts) -> Box<Self> {
        let listed = |wanted: &[u8]| presentation.origins.iter().find(|origin| origin.as_bytes() == wanted);
        let origin =
            request.headers.get(ORIGIN).and_then(|origin| listed(origin.as_bytes()).or(listed(b"*")));
        Box::new(Self { origin: origin.cloned(), presentation: presentation.clone() })
    }

    /// The response that the rules have for this denial, if they have one. A limit's own comes first.
    pub(super) fn denial(&self, denied: &Denied) -> Option<Response<Bytes>> {
        let Presentation { by_limit, body, .. } = &*self.presentation;
        let own = denied.violated().filter_map(|usage| Some((by_limit.get(usage.limit().name())?, usage)));
        let own =
            own.max_by_key(|(_, usage)| usage.retry_after().unwrap_or(Duration::MAX)).map(|(own, _)| own);
        let status = own.map_or(denied.status(), |own| own.status);
        let seconds = denied.retry_after().map(|wait| wait.as_millis().div_ceil(1000).max(1).to_string());
        let common = body.as_ref().filter(|_| denied.store_error().is_none() && seconds.is_some());
        let Some((content_type, text)) = own.and_then(|own| own.body.as_ref()).or(common) else {
            return own.map(|_| quota_exceeded(denied, status));
        };
        let mut response =
            Response::new(text.replace("{retry_after}", seconds.as_deref().unwrap_or("null")).into());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, content_type.clone());
        Some(response)
    }

    /// Lets the page read a response that the layer has made itself.
    pub(super) fn allow(&self, headers: &mut HeaderMap) {
        if !self.presentation.origins.is_empty() {
            headers.append(VARY, HeaderValue::from_static("origin"));
        }
        let Some(origin) = &self.origin else { return };
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        if origin != "*" {
            headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
    }

    /// Lets the page read the quota headers, if it may read the response at all.
    pub(super) fn expose(&self, headers: &mut HeaderMap) {
        const NAMES: &str = "retry-after, ratelimit, ratelimit-limit, ratelimit-remaining, ratelimit-reset, ratelimit-policy, \
                             x-ratelimit-limit, x-ratelimit-remaining, x-ratelimit-reset";
        if self.origin.is_some() {
            headers.append(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(NAMES));
        }
    }
}
