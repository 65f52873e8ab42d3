use std::{net::IpAddr, path::Path};

use http::{HeaderName, HeaderValue, Request, Uri};
use tower_weir::{BoxError, PeerAddr, internal};

pub(crate) fn run(
    file: &Path,
    method: &str,
    path: &str,
    headers: &[String],
    ip: Option<IpAddr>,
) -> Result<String, BoxError> {
    let rules = internal::load_to_show(file)?.rules();
    let (mut request, ()) = Request::new(()).into_parts();
    request.method = method
        .to_ascii_uppercase()
        .parse()
        .map_err(|_| format!("invalid method {method:?}; write one such as GET"))?;
    let target = path.parse::<Uri>().ok().filter(|target| target.path().starts_with('/'));
    request.uri = target.ok_or("the path is invalid; write one such as /users/1")?;
    for line in headers {
        let (name, value) = header(line).ok_or("a header is invalid; write one such as 'User-Agent: bot'")?;
        request.headers.append(name, value);
    }
    if let Some(ip) = ip {
        request.extensions.insert(PeerAddr::new((ip, 0).into()));
    }
    Ok(rules.explain_request(&request))
}

fn header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}
