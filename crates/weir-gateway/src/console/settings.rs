//! The section `[console]` of the rules file.

use std::net::SocketAddr;

use tower_weir::{BoxError, config::Config, internal};

use super::access::Access;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) listen: SocketAddr,
    pub(crate) access: Access,
}

impl Settings {
    /// `listen` has been read with the gateway's other addresses.
    pub(crate) fn read(config: &Config, listen: Option<SocketAddr>) -> Result<Option<Self>, BoxError> {
        let required = [("listen", "127.0.0.1:8090"), ("token", "${WEIR_TOKEN}")];
        internal::check_section(config, "console", &["listen", "token", "read_only"], &required)?;
        let is_read_only = internal::setting(config, "console.read_only", |text| {
            text.trim().to_ascii_lowercase().parse().map_err(|_| "write true or false")
        })?;
        let access = internal::setting(config, "console.token", |token| match token.trim() {
            "" => Err(
                "it is empty, and nothing is served without a token; make one with `openssl rand -hex 24`",
            ),
            token if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err("a header cannot carry it; use ASCII letters, digits and signs, with no spaces")
            }
            token => Ok(Access::new(token, is_read_only.unwrap_or(false))),
        })?;
        Ok(listen.zip(access).map(|(listen, access)| Self { listen, access }))
    }
}
