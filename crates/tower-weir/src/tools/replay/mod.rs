//! Tries rules on past traffic, in memory and on a made-up clock.
//!
//! ```
//! # use std::time::{Duration, SystemTime};
//! # use tower_weir::{KeyBy, Quota, Rule, replay::Replay};
//! let mut replay = Replay::new(Rule::new("api", Quota::per_minute(2)).key(KeyBy::global()));
//! let (request, ()) = http::Request::new(()).into_parts();
//! for second in 0..3 {
//!     replay.request(SystemTime::UNIX_EPOCH + Duration::from_secs(second), &request, None);
//! }
//! assert_eq!(replay.finish()[0].denied, 1);
//! ```

mod run;

pub use self::run::{KeyReport, LimitReport, Replay};
