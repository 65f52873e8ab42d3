//! A URL of the seller's service, to which the gateway posts JSON.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, Uri,
    header::{CONTENT_TYPE, USER_AGENT},
};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tower_weir::{BoxError, config::Config, internal};

use crate::{header_table, tls};

/// Servers such as Node's and uvicorn close an idle connection after 5 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) url: Uri,
    headers: HeaderMap,
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl Endpoint {
    /// Reads `url` and `headers` from the `section`, if the file has it.
    pub(super) fn read(config: &Config, section: &str) -> Result<Option<Self>, BoxError> {
        let Some(url) = internal::setting(config, &format!("{section}.url"), url)? else { return Ok(None) };
        let mut headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (USER_AGENT, HeaderValue::from_static("weir")),
        ]);
        for (name, value) in header_table::read(config, &format!("{section}.headers"), header_table::value)? {
            headers.try_insert(name, value)?;
        }

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls::config_for(&url)?).https_or_http();
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector.enable_http1().wrap_connector(tcp));
        Ok(Some(Self { url, headers, client }))
    }

    /// Posts `json`, with the `extra` headers. Every call may be repeated, so one that meets a closed connection is sent again.
    pub(super) async fn post(
        &self,
        json: &serde_json::Value,
        extra: HeaderMap,
    ) -> Result<Response<Incoming>, String> {
        let mut request = Request::new(Full::from(json.to_string()));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.url.clone();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().extend(extra);
        let result = match self.client.request(request.clone()).await {
            Err(error) if !error.is_connect() => self.client.request(request).await,
            result => result,
        };
        result.map_err(|error| root_cause(&error))
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The text is never quoted back, as it may hold a secret.
fn url(text: &str) -> Result<Uri, &'static str> {
    const FORM: &str = "write a whole URL, such as \"http://127.0.0.1:3000/internal/plan\"";
    let url: Uri = text.trim().parse().map_err(|_| FORM)?;
    let (Some("http" | "https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
        return Err(FORM);
    };
    if authority.as_str().contains('@') {
        return Err("it cannot hold a user or a password; put an `authorization` header in `headers`");
    }
    if authority.host().is_empty() || authority.as_str() != authority.host() && authority.port().is_none() {
        return Err(FORM);
    }
    Ok(url)
}
