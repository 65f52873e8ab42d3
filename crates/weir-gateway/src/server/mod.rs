//! A running gateway: starting, accepting, reloading and stopping, for every frontend alike.

mod admin;
pub(crate) mod demo;
mod fit;
mod key_forms;
mod listener;
pub(crate) mod logging;
mod open_frontends;
mod recorder;
mod reload;
pub(crate) mod serve;
mod settings;
pub(crate) mod standalone_console;
mod workers;

pub(crate) use self::{
    logging::Format,
    settings::{DEFAULT_LISTEN, Settings, address},
};
