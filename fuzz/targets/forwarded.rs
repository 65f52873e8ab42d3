//! Any header can be read, and none changes the address that a trusted proxy appends to it.
#![no_main]

use http::{HeaderName, Request};
use tower_weir::{ClientIp, PeerAddr};

libfuzzer_sys::fuzz_target!(|sent: &[u8]| {
    for (name, appended) in [("x-forwarded-for", ", 203.0.113.7"), ("forwarded", ", for=\"203.0.113.7:1\"")] {
        let client_ip = ClientIp::behind(["10.0.0.0/8"]).unwrap().header(HeaderName::from_static(name));
        let address = |value: &[u8]| {
            let request =
                Request::builder().header(name, value).extension(PeerAddr::new(([10, 0, 0, 1], 1).into()));
            request.body(()).ok().map(|request| client_ip.address(&request.into_parts().0).unwrap())
        };
        if address(sent).is_some() {
            assert_eq!(address(&[sent, appended.as_bytes()].concat()), Some([203, 0, 113, 7].into()));
        }
    }
});
