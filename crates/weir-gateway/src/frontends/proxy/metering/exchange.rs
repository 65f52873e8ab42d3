//! A metered request, from its admission to the head of its response.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, Method, Response,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, RANGE, TE},
    request::Parts,
};
use parking_lot::Mutex;
use tower_weir::internal::{CostSource, RefundIfUnsent};

use super::{
    body::{Metered, Reading, read_on},
    documents::Documents,
    prompt::Prompt,
    request::{Endpoint, MAX_BODY_BYTES, ask_for_usage},
    settlement::{Generation, Meter, Settlement},
    usage_event::UsageEventFilter,
};
use crate::{
    frontends::proxy::{download::Download, error::ProxyError, upload::Upload},
    lifetime::Lifetime,
};

pub(in crate::frontends::proxy) struct Exchange {
    settlement: Settlement,
    filter: Option<UsageEventFilter>,
}

impl Exchange {
    pub(in crate::frontends::proxy) fn new(request: Arc<RefundIfUnsent>, meters: Vec<Arc<Meter>>) -> Self {
        Self { settlement: Settlement::new(request, meters), filter: None }
    }

    /// Changes the request so that its response will give a cost that can be read.
    pub(in crate::frontends::proxy) async fn prepare(
        &mut self,
        head: &mut Parts,
        upload: &Upload,
        patience: Duration,
    ) -> Result<(), ProxyError> {
        if self.settlement.documents.is_some() {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(RANGE);
        }
        if self.settlement.sources().any(|source| matches!(source, CostSource::Header(_))) {
            head.headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        let counts_tokens = self.settlement.sources().any(|source| matches!(source, CostSource::Llm(_)));
        let endpoint = Endpoint::of(head.uri.path());
        let only_fetches = upload.is_empty() && (head.method.is_safe() || head.method == Method::DELETE);
        if !counts_tokens || only_fetches || endpoint.is_stored {
            return Ok(());
        }

        let prompt = Arc::new(Mutex::new(Documents::new(Prompt::default())));
        self.settlement.generation = Some(Generation { endpoint, prompt: prompt.clone() });
        upload.watch(move |data| prompt.lock().read_all(data.clone()));
        if (endpoint.is_completions || endpoint.is_responses) && !upload.is_empty() {
            self.ask_for_usage(head, upload, endpoint, patience).await?;
        }
        Ok(())
    }

    async fn ask_for_usage(
        &mut self,
        head: &mut Parts,
        upload: &Upload,
        endpoint: Endpoint,
        patience: Duration,
    ) -> Result<(), ProxyError> {
        let mut encodings = head.headers.get_all(CONTENT_ENCODING).iter();
        if encodings.any(|encoding| !encoding.as_bytes().eq_ignore_ascii_case(b"identity")) {
            return Err(ProxyError::Unbillable("the request's body must not be compressed"));
        }
        let mut body = upload.read_whole(MAX_BODY_BYTES, patience).await?;
        if !body.is_empty()
            && let Some(changed) = ask_for_usage(&body, endpoint).map_err(ProxyError::Unbillable)?
        {
            body = changed.into();
            self.filter = Some(UsageEventFilter::default());
        }
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        upload.replace(body);
        Ok(())
    }

    /// Waits for the `response`. If the client hangs up meanwhile, the response is still read for a while.
    pub(in crate::frontends::proxy) async fn run(
        self,
        response: impl Future<Output = Result<Response<Download>, ProxyError>> + Send + 'static,
        lifetime: &Lifetime,
    ) -> Result<Response<Metered>, ProxyError> {
        let request = self.settlement.request.clone();
        let mut waiting = Waiting { response: Some(self.read_head(response).boxed()), request, lifetime };
        let response = waiting.finish().await?;
        Ok(response.map(|reading| Metered::new(reading, lifetime.clone())))
    }

    async fn read_head(
        mut self,
        response: impl Future<Output = Result<Response<Download>, ProxyError>>,
    ) -> Result<Response<Reading>, ProxyError> {
        let mut response = match response.await {
            Ok(response) => response,
            Err(error) => {
                self.settlement.fail();
                return Err(error);
            }
        };
        self.settlement.read_head(response.status(), response.headers());
        let filter = self.filter.filter(|_| response.status().is_success());
        if filter.is_some() {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        Ok(response.map(|body| Reading::new(body, self.settlement, filter)))
    }
}

/// Holds a response that has not come yet, so that it can outlive the client's request.
struct Waiting<'a> {
    response: Option<BoxFuture<'static, Result<Response<Reading>, ProxyError>>>,
    request: Arc<RefundIfUnsent>,
    lifetime: &'a Lifetime,
}

impl Waiting<'_> {
    async fn finish(&mut self) -> Result<Response<Reading>, ProxyError> {
        let response = self.response.as_mut().ok_or(ProxyError::Body)?.await;
        self.response = None;
        response
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        // A request that has not been sent is simply dropped, which refunds it.
        let Some(response) = self.response.take().filter(|_| self.request.is_sent()) else { return };
        read_on(self.lifetime, async {
            if let Ok(response) = response.await {
                response.into_body().drain().await;
            }
        });
    }
}
