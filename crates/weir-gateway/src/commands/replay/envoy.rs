//! The default text formats of Envoy and Istio.

use http::StatusCode;

use super::line::{self, FORWARDED_FOR, Headers, Line, Reader, Unread};

/// What stands between two fields in quotes. Envoy escapes nothing, so a user agent can hold this too.
const BETWEEN: &str = "\" \"";

pub(super) fn read(text: &str, reader: &mut Reader) -> Result<Line, Unread> {
    let mut fields = || {
        let (time, rest) = text.strip_prefix('[')?.split_once("] \"")?;
        let (request, rest) = rest.split_once("\" ")?;
        let (quoted, tail) = rest.rsplit_once('"')?;
        let [_upstream, host, _id, start] = Vec::from_iter(quoted.rsplitn(4, BETWEEN)).try_into().ok()?;
        let (start, agent) = start.split_once(BETWEEN)?;
        let chain = start.rsplit_once('"')?.1;
        let status = start.split(' ').next()?;
        Some((
            reader.any_time(time)?,
            line::request_line(request.as_bytes())?,
            [status, chain, agent, host, tail],
        ))
    };
    let (at, (method, target), [status, chain, agent, host, tail]) = fields().ok_or(Unread::NoRequest)?;
    let mut headers = Headers::new();
    for (name, value) in [("host", host), ("user-agent", agent), (FORWARDED_FOR, chain)] {
        reader.keep(&mut headers, name, value.as_bytes());
    }
    // Istio adds the peer. Envoy's own format has it only at the end of the chain.
    let client = reader.sender(tail.split_whitespace().nth(3).unwrap_or(chain), &mut headers)?;
    Ok(Line { at, client, method, target, headers, status: StatusCode::from_bytes(status.as_bytes()).ok() })
}
