//! What changes in the headers on the way through.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
        TRANSFER_ENCODING, UPGRADE, VIA,
    },
    request::Parts,
};

use super::error::ProxyError;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub(super) struct Peer {
    pub(super) address: IpAddr,
    text: Option<HeaderValue>,
}

impl Peer {
    pub(super) fn new(address: IpAddr) -> Self {
        Self { address, text: address.to_canonical().to_string().try_into().ok() }
    }
}

/// No other upgrade is passed on: through one to HTTP/2, requests would travel uncounted.
pub(super) fn asks_for_websocket<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    request.version() == Version::HTTP_11
        && has_token(headers, UPGRADE, "websocket")
        && has_token(headers, CONNECTION, "upgrade")
}

/// Refuses a request that we and the upstream might read differently.
pub(super) fn check(request: &Parts) -> Result<(), ProxyError> {
    let mut hosts = request.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
    let is_valid =
        |host: &[u8]| host.iter().all(|byte| byte.is_ascii_graphic() && !b"/\\@?#,".contains(byte));
    if !hosts.next().map_or(request.version != Version::HTTP_11, is_valid) || hosts.next().is_some() {
        return Err(ProxyError::Host);
    }
    if is_coded(&request.headers) { Err(ProxyError::CodedRequest) } else { Ok(()) }
}

/// Whether the body has a transfer coding that hyper does not undo. Its label is hop-by-hop, and would be lost.
pub(super) fn is_coded(headers: &HeaderMap) -> bool {
    headers.contains_key(TRANSFER_ENCODING)
        && !tokens(headers, TRANSFER_ENCODING).map(str::to_ascii_lowercase).eq(["chunked"])
}

/// The content type of a gRPC or gRPC-Web call.
pub(super) fn grpc_type(request: &Parts) -> Option<&HeaderValue> {
    let kind = (request.method == Method::POST).then(|| request.headers.get(CONTENT_TYPE))??;
    kind.as_bytes().starts_with(b"application/grpc").then_some(kind)
}

/// Makes the changes that the limiter must see too, or it would count a key that the upstream never gets.
pub(super) fn prepare_for_limiter(request: &mut Parts) {
    // A host in the target wins over the Host header, and is no more than a name to pass on.
    let authority = request.uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    if let Some(host) = authority.and_then(|host| host.parse().ok()) {
        request.headers.insert(HOST, host);
    }
    remove_named_by_connection(&mut request.headers);
}

pub(super) fn prepare_request(request: &mut Parts, peer: &Peer, websocket: bool) {
    let headers = &mut request.headers;
    let takes_trailers = has_token(headers, TE, "trailers");
    remove_hop_by_hop(headers, websocket);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if request.version == Version::HTTP_2 {
        join(headers, COOKIE, "; ", None);
    }

    let via = match request.version {
        Version::HTTP_10 => "1.0 weir",
        Version::HTTP_2 => "2 weir",
        _ => "1.1 weir",
    };
    join(headers, VIA, ", ", Some(&HeaderValue::from_static(via)));

    join(headers, FORWARDED_FOR, ", ", peer.text.as_ref());
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static("http"));
    if let Some(host) = headers.get(HOST).cloned() {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
}

pub(super) fn prepare_response<B>(response: &mut Response<B>, websocket: bool) {
    remove_named_by_connection(response.headers_mut());
    remove_hop_by_hop(response.headers_mut(), websocket);
    // An upstream that speaks HTTP/1.0 must not make our side close the connection.
    *response.version_mut() = Version::HTTP_11;
}

/// Removes the headers that `Connection` names. Those that frame the message, or that we still have to read,
/// stay for now.
fn remove_named_by_connection(headers: &mut HeaderMap) {
    let named = tokens(headers, CONNECTION).filter_map(|token| token.parse::<HeaderName>().ok());
    let spared = [CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE];
    for name in named.filter(|name| !spared.contains(name)).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, websocket: bool) {
    const ALWAYS: [HeaderName; 7] = [
        CONNECTION,
        PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION,
        TE,
        TRANSFER_ENCODING,
        UPGRADE,
        HeaderName::from_static("keep-alive"),
    ];
    let fixed = |name: &&HeaderName| ALWAYS.contains(name) || *name == "proxy-connection";
    let mut names: Vec<HeaderName> = headers.keys().filter(fixed).cloned().collect();
    if names.contains(&TRANSFER_ENCODING) {
        names.push(CONTENT_LENGTH);
    }
    for name in names {
        headers.remove(name);
    }
    if websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Puts all the lines of a header, and then `last`, on one.
fn join(headers: &mut HeaderMap, name: HeaderName, separator: &str, last: Option<&HeaderValue>) {
    let joined = match headers.get_all(&name).iter().next() {
        None => last.cloned(),
        Some(_) => {
            let lines: Vec<&[u8]> =
                headers.get_all(&name).iter().chain(last).map(HeaderValue::as_bytes).collect();
            lines.join(separator.as_bytes()).try_into().ok()
        }
    };
    if let Some(joined) = joined {
        headers.insert(name, joined);
    }
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(','))
        .map(str::trim)
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token))
}
