use std::net::{IpAddr, SocketAddr};

use http::Extensions;

/// This goes in the response as well as the log, because a test often has no log.
pub(crate) const NO_PEER: &str = "the rate limiter was not given the peer's address: with axum, serve \
    `app.into_make_service_with_connect_info::<SocketAddr>()`, or in a test add `.layer(MockConnectInfo(address))` \
    last, so that it is outside the rate limit; with tonic, enable tower-weir's `tonic` feature; otherwise put a \
    `tower_weir::PeerAddr` in each request's extensions";

/// The address at the other end of the connection, for servers that are neither axum nor tonic.
///
/// Put it in each request's extensions, outside the layer. It wins over axum's `ConnectInfo` and
/// tonic's `TcpConnectInfo`.
///
/// ```
/// # let (mut request, peer) = (http::Request::new(()), std::net::SocketAddr::from(([192, 0, 2, 1], 50000)));
/// request.extensions_mut().insert(tower_weir::PeerAddr::new(peer));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerAddr(SocketAddr);

impl PeerAddr {
    /// Wraps the address that `accept` gave.
    pub fn new(address: SocketAddr) -> Self {
        Self(address)
    }

    /// The address.
    pub fn get(self) -> SocketAddr {
        self.0
    }
}

pub(super) fn peer(extensions: &Extensions) -> Option<IpAddr> {
    let peer = extensions.get().copied().map(PeerAddr::get);
    #[cfg(feature = "axum")]
    let peer = {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        peer.or_else(|| extensions.get::<ConnectInfo<SocketAddr>>().map(|info| info.0))
            .or_else(|| extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| info.0))
    };
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| extensions.get::<tonic::transport::server::TcpConnectInfo>()?.remote_addr());
    peer.map(|peer| peer.ip().to_canonical())
}
