//! What a layer and all its services have in common.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;

use super::hooks::Hooks;
use crate::{limiter::Limiter, model::Padding, rules::Rules};

#[derive(Clone)]
#[repr(C)]
pub(super) struct Shared {
    pub(super) padding: Padding,
    pub(super) limiter: Limiter,
    pub(super) rules: Arc<ArcSwap<Rules>>,
    pub(super) hooks: Option<Arc<Hooks>>,
    /// Set if a proxy only asks about each request: it waits so long at most, and the response is never seen.
    pub(super) patience: Option<Duration>,
}
