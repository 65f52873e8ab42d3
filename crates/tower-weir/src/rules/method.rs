//! The ways in which servers read a request's method.

use std::borrow::Cow;

use http::{HeaderName, request::Parts};

/// Many frameworks let one of these stand in for the method, for clients that can only send POST.
const OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

/// The methods that a request asks to be taken for, besides its own.
pub(super) fn overrides(request: &Parts) -> Vec<Cow<'_, str>> {
    let mut methods = Vec::new();
    for name in &OVERRIDES {
        for line in request.headers.get_all(name).iter().filter_map(|line| line.to_str().ok()) {
            methods.extend(line.split(',').map(|method| Cow::Borrowed(method.trim())));
        }
    }
    let query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    methods.extend(query.filter(|(name, _)| name == "_method").map(|(_, method)| method));
    methods
}
