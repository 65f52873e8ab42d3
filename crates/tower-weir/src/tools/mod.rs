//! What the commands of an operator are built on. Nothing on the way of a request imports it.

#[cfg(feature = "toml")]
pub(crate) mod examine;
mod keys;
pub mod replay;
pub(crate) mod scan;
mod top;

#[cfg(feature = "toml")]
pub use self::examine::StoreReport;
pub use self::top::Top;
