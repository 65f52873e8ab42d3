//! A rate is refused, or reads back from how it is written.
#![no_main]

use tower_weir::Quota;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(quota) = text.parse::<Quota>() {
        assert_eq!(quota.to_string().parse(), Ok(quota));
    }
    let _ = tower_weir::internal::parse_duration(text);
});
