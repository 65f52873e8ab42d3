//! A limit's name.

/// It is shared with every limit that is derived from one, such as those of its plans.
pub(crate) struct Name {
    pub(crate) text: String,
    /// The series of `weir_decisions_total` that have this name, which are costly to make for each request.
    #[cfg(feature = "metrics")]
    pub(crate) metric_keys: [std::sync::OnceLock<Box<metrics::Key>>; 16],
}

impl Name {
    pub(super) fn new(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            #[cfg(feature = "metrics")]
            metric_keys: Default::default(),
        }
    }
}
