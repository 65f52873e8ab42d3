//! The one step between the rules and the limiter: it starts the shadow charges, and has the rest decided.

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::rejection::Rejection;
use crate::{
    extract::Refusal,
    limiter::{Allowed, Decision, Denied, Limiter, Receipt, Related},
    problems::Reason,
    rules::{Counting, Occasion, Rules, Selection},
};

pub(super) type Verdict = Result<Pass, Rejection>;

/// A request that the limits have admitted.
pub(super) struct Pass {
    pub(super) allowed: Allowed,
    /// Its limits that count only some statuses.
    pub(super) counting: Vec<Counting>,
    /// An extractor's response, which takes the place of the inner service's.
    pub(super) refusal: Option<Refusal>,
}

/// Either way the request's head comes back with the verdict.
pub(super) enum Admission {
    Decided(Parts, Verdict),
    Waiting(BoxFuture<'static, (Parts, Verdict)>),
}

pub(super) fn admit(limiter: &Limiter, rules: &Rules, mut head: Parts) -> Admission {
    if rules.is_empty() {
        limiter.problems().uncounted(Reason::NoLimits, "the layer has no rules; add a limit");
    }
    let (decision, rest) = match rules.select_now(&head) {
        Some(Ok(selection)) => begin(limiter, selection, &head),
        Some(Err(error)) => return Admission::Decided(head, Err(error.into())),
        None => {
            let (limiter, rules) = (limiter.clone(), rules.clone());
            return Admission::Waiting(Box::pin(async move {
                let (decision, rest) = match rules.select(&mut head, Occasion::Traffic).await {
                    Ok(selection) => begin(&limiter, selection, &head),
                    Err(error) => return (head, Err(error.into())),
                };
                (head, rest.verdict(decision.finish().await))
            }));
        }
    };
    if decision.needs_redis() {
        return Admission::Waiting(Box::pin(async move { (head, rest.verdict(decision.finish().await)) }));
    }
    Admission::Decided(head, rest.verdict(decision.conclude()))
}

/// What a verdict needs besides the limiter's decision.
struct Rest {
    related: Related,
    counting: Vec<Counting>,
    refusal: Option<Refusal>,
}

fn begin(limiter: &Limiter, selection: Selection, head: &Parts) -> (Decision, Rest) {
    let Selection { charges, shadows, counting, refusal } = selection;
    let shadows = shadows.into_iter().map(|(limit, charge)| limiter.shadow(limit, charge));
    let related = Related { shadows: shadows.collect(), outer: head.extensions.get().cloned() };
    (limiter.begin(charges), Rest { related, counting, refusal })
}

impl Rest {
    fn verdict(self, decided: Result<Receipt, Denied>) -> Verdict {
        let Self { related, counting, refusal } = self;
        Ok(Pass { allowed: Allowed::new(decided?, related), counting, refusal })
    }
}
