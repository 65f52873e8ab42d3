use std::sync::Arc;

use http::Uri;
use hyper_rustls::ConfigBuilderExt;
use rustls::{ClientConfig, RootCertStore};
use tower_weir::BoxError;

/// The TLS settings for connections to `server`. A plain server must not need the machine to have root certificates.
pub(crate) fn config_for(server: &Uri) -> Result<ClientConfig, BoxError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = if server.scheme_str() == Some("https") {
        builder
            .with_native_roots()
            .map_err(|error| format!("{error}; install root certificates, or set SSL_CERT_FILE"))?
    } else {
        builder.with_root_certificates(RootCertStore::empty())
    };
    Ok(builder.with_no_client_auth())
}
