//! The rules file.
//!
//! ```toml
//! [store]
//! url = "${REDIS_URL}"
//!
//! [[limit]]
//! name = "api"
//! rate = "100/min"
//! ```
//!
//! ```no_run
//! # use tower_weir::{RateLimitLayer, config::Config};
//! let config = Config::load("weir.toml")?;
//! let layer = RateLimitLayer::new(config.limiter()?, config.rules());
//! # Ok::<(), tower_weir::ConfigError>(())
//! ```
//!
//! `docs/reference/file.md` in the repository lists every key.

mod billing;
mod document;
mod file;
mod gateway;
mod limit;
mod reader;
pub(crate) mod rules;
mod size;
mod store;

pub use self::file::Config;
pub use crate::tools::StoreReport;

pub(crate) use self::reader::Reader;
