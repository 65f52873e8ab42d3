use std::{collections::HashMap, sync::Arc};

use super::{key::Key, quota::Quota};

/// The quotas that a rule gives keys in place of its own. They travel with the rule's limit, so that a call that is
/// given that limit and a key finds the counter that the key's requests draw on.
#[derive(Clone, Default)]
pub(crate) struct KeyQuotas {
    pub(crate) fixed: Arc<HashMap<Key, Quota>>,
    /// The quota of any other key comes from its request.
    pub(crate) is_per_request: bool,
    /// The tenants that have a weight of their own.
    pub(crate) weights: Arc<HashMap<Key, u32>>,
}
