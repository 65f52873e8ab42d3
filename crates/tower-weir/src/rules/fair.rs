//! A rule whose key is a pool that tenants share.

use std::sync::Arc;

use http::request::Parts;

use super::{check::Problem, rule::Rule};
use crate::{
    extract::KeyBy,
    model::{Key, tenant::check_weight},
};

type WeightFn = dyn Fn(&Parts) -> u32 + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Fair {
    pub(super) tenant: Option<KeyBy>,
    weight_fn: Option<Arc<WeightFn>>,
}

impl Rule {
    /// Shares each key's budget among tenants, so that none can starve another. One tenant alone can use the whole rate, and
    /// those that want more than there is get it by their weights. `tenant` is what [`key`](Self::key) takes, and the key is then
    /// global unless you give one.
    ///
    /// The quota must be slots or a token bucket, which is the default here. Every made-up tenant gets a share, so
    /// authenticate first.
    ///
    /// ```
    /// # use tower_weir::{Key, KeyBy, Quota, Rule};
    /// #[derive(Clone)]
    /// struct Tenant { id: u64, seats: u32 }
    ///
    /// let provider = Rule::new("provider", Quota::per_minute(500_000))
    ///     .fair_by(KeyBy::extension(|tenant: &Tenant| Key::id(tenant.id)))
    ///     .weight_fn(|request| request.extensions.get::<Tenant>().map_or(1, |tenant| tenant.seats.clamp(1, 100)));
    /// ```
    pub fn fair_by(mut self, tenant: impl Into<KeyBy>) -> Self {
        if self.has_default_key {
            self.key = KeyBy::global();
        }
        (self.fair.tenant, self.limit) = (Some(tenant.into()), self.limit.into_pool());
        self
    }

    /// Computes the weight of each request's tenant, from 1 to 100. The default is 1. With any other, the request gets 503.
    pub fn weight_fn(mut self, weight: impl Fn(&Parts) -> u32 + Send + Sync + 'static) -> Self {
        self.fair.weight_fn = Some(Arc::new(weight));
        self
    }

    /// Gives one tenant a weight of its own, which wins over [`weight_fn`](Self::weight_fn).
    pub fn weight_for(mut self, tenant: Key, weight: u32) -> Self {
        Arc::make_mut(&mut self.limit.key_quotas_mut().weights).insert(tenant, weight);
        self
    }

    pub(super) fn weight_of(&self, tenant: &Key, request: &Parts) -> u32 {
        self.limit
            .fixed_weight(tenant)
            .or_else(|| self.fair.weight_fn.as_ref().map(|weight| weight(request)))
            .unwrap_or(1)
    }

    /// Where the key is, and then any tenant.
    pub(super) fn keys(&self) -> impl Iterator<Item = &KeyBy> {
        std::iter::once(&self.key).chain(&self.fair.tenant)
    }

    /// The first of those that a request can lack, or else the key.
    pub(super) fn needed(&self) -> &KeyBy {
        self.keys().find(|key| key.can_be_missing()).unwrap_or(&self.key)
    }

    pub(super) fn check_fair(&self) -> Result<(), Problem> {
        let mut weights = self.limit.key_quotas().into_iter().flat_map(|quotas| quotas.weights.iter());
        let Some(tenant) = &self.fair.tenant else {
            return match weights.next().is_some() || self.fair.weight_fn.is_some() {
                true => {
                    Err(("weights", "weights are for a fair limit; add `fair_by`, or remove them".to_owned()))
                }
                false => Ok(()),
            };
        };
        let by = tenant.to_string();
        if by == "global" || by == self.key.to_string() && !tenant.is_custom() {
            let fix = r#"let `key` name the pool, such as "global", and `fair_by` who shares it"#;
            return Err(("fair_by", format!("each pool would have only one tenant; {fix}")));
        }
        self.quotas()
            .try_for_each(|quota| self.limit.check_pool(quota))
            .map_err(|error| ("fair_by", error.to_string()))?;
        let by_tenant = self.clone().key(tenant.clone());
        weights.try_for_each(|(key, weight)| {
            check_weight(*weight).map_err(|error| ("weights", error.to_string()))?;
            if !tenant.is_custom() && !by_tenant.can_give(key) {
                return Err(("weights", format!("a weight is for a key of a kind that {by} never gives; the method of `KeyBy` says which it does")));
            }
            Ok(())
        })
    }
}
