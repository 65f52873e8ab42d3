use crate::model::{Key, Quota};

/// An operator's block. It belongs to the limit's name and the key, and not to a counter, so no change of quota ends it.
#[derive(Clone, Debug)]
pub(crate) struct NamedBlock {
    pub(crate) limit: String,
    pub(crate) key: Key,
    pub(crate) ends_ms: u64,
    /// A block that is lifted stays stored until its end. So one that is missing was lost, and can be put back.
    pub(crate) is_lifted: bool,
    /// The quotas whose counters were blocked with it. A reset must reach those, or going back to one would block again.
    pub(crate) counters: Vec<Quota>,
}

impl NamedBlock {
    /// How many milliseconds it still holds.
    pub(crate) fn left(&self, now: u64) -> u64 {
        if self.is_lifted { 0 } else { self.ends_ms.saturating_sub(now) }
    }
}
