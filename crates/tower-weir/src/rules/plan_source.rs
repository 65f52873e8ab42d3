//! How the rules ask the gateway for a caller's plan.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::resolve::KeyError;
use crate::{
    extract::{Found, Incoming, KeyBy, NoPlan, Plan},
    model::Key,
};

/// Finds callers' plans. The gateway implements it with the seller's service.
pub trait PlanSource: Send + Sync {
    /// The caller's plan, if that is known without asking.
    fn cached(&self, key: &Key) -> Option<Arc<Plan>>;

    /// Asks for the caller's plan.
    fn find(&self, caller: Caller) -> BoxFuture<'static, Result<Arc<Plan>, NoPlan>>;
}

/// Whose plan is wanted. It has no `Debug` output, as it holds a secret.
#[allow(missing_debug_implementations)]
pub struct Caller {
    /// Stands for the credential in a cache.
    pub key: Key,
    /// The token or the API key that the client sent.
    pub credential: String,
    /// The key of the client's address.
    pub address: Key,
}

/// What the rules file's `[lookup]` adds to a set of rules.
#[derive(Default)]
pub(super) struct PlanLookup {
    /// Where the credential is. The first of these that a request has is used.
    pub(super) credentials: Vec<KeyBy>,
    pub(super) source: OnceLock<Arc<dyn PlanSource>>,
}

impl PlanLookup {
    /// Starts to find the plan of the request's caller. It returns `None` if the request has no credential.
    pub(super) fn start(&self, request: &Incoming<'_>) -> Result<Option<Finding>, KeyError> {
        for by in &self.credentials {
            match by.find(request, None, &mut Vec::new().into_iter()) {
                Found::Missing => {}
                Found::Key(key) => return self.find(by, key, request).map(Some),
                _ => return Err(KeyError::Conflicting(by.to_string())),
            }
        }
        Ok(None)
    }

    fn find(&self, by: &KeyBy, key: Key, request: &Incoming<'_>) -> Result<Finding, KeyError> {
        let source = self.source.get().ok_or(KeyError::NoPlan(NoPlan::Unavailable))?;
        if let Some(plan) = source.cached(&key) {
            return Ok(Finding::Cached(plan));
        }
        let credential = by.credential(request.parts).ok_or_else(|| KeyError::Conflicting(by.to_string()))?;
        let address = request.ip_key().ok_or(KeyError::NoPeer)?;
        Ok(Finding::Asking(source.find(Caller { key, credential, address })))
    }

    /// The refusal of a request that has no credential.
    pub(super) fn missing_credential(&self) -> KeyError {
        KeyError::NoCredential(self.to_string())
    }
}

pub(super) enum Finding {
    Cached(Arc<Plan>),
    Asking(BoxFuture<'static, Result<Arc<Plan>, NoPlan>>),
}

impl Finding {
    /// Waits for the plan, and puts it into the `request`.
    pub(super) async fn add_to(self, request: &mut Parts) -> Result<(), KeyError> {
        let plan = match self {
            Self::Cached(plan) => plan,
            Self::Asking(answer) => answer.await.map_err(KeyError::NoPlan)?,
        };
        request.extensions.insert(plan);
        Ok(())
    }
}

/// Where the credential is, as the rules file writes it.
impl fmt::Display for PlanLookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = Vec::from_iter(self.credentials.iter().map(KeyBy::to_string));
        f.write_str(&places.join(" or "))
    }
}

impl fmt::Debug for PlanLookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlanLookup({self})")
    }
}
