//! The ways in which servers read a request's method.

use std::borrow::Cow;

use http::{HeaderName, request::Parts};

use crate::extract::named;

/// Many frameworks let one of these stand in for the method, for clients that can only send POST.
pub(super) static OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

/// The methods that a request asks to be taken for, besides its own.
pub(super) fn overrides(request: &Parts) -> Vec<Cow<'_, str>> {
    let mut methods = Vec::new();
    for name in &OVERRIDES {
        for line in named::header(&request.headers, name).filter_map(|line| str::from_utf8(line.value).ok()) {
            methods.extend(line.split(',').map(|method| Cow::Borrowed(method.trim())));
        }
    }
    methods.extend(named::query(request, "_method").map(|found| found.value));
    methods
}
