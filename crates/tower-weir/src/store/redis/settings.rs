use std::{sync::Once, time::Duration};

use crate::clock::Clock;

/// What all the nodes of one store share.
pub(crate) struct Settings {
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) queue_capacity: usize,
    pub(crate) clock: Clock,
    pub(crate) eviction_warning: Once,
}
