//! The one step between the rules and the limiter: it starts the shadow charges, and has the rest decided.

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::rejection::Rejection;
use crate::{
    limiter::{Allowed, Decision, Limiter, Related},
    problems::Reason,
    rules::{Matches, Rules, Selection},
};

pub(super) type Verdict = Result<Allowed, Rejection>;

/// Either way the request's head comes back with the verdict.
pub(super) enum Admission {
    Decided(Parts, Verdict),
    Waiting(BoxFuture<'static, (Parts, Verdict)>),
}

pub(super) fn admit(limiter: &Limiter, rules: &Rules, matches: Matches, head: Parts) -> Admission {
    if rules.is_empty() {
        limiter.problems().uncounted(Reason::NoLimits, "the layer has no rules; add a limit");
    }
    if let Some(lookups) = rules.start_lookups(&head, &matches) {
        let (limiter, rules) = (limiter.clone(), rules.clone());
        return Admission::Waiting(Box::pin(async move {
            let looked_up = lookups.await;
            let selection = rules.select(&head, &matches, looked_up);
            match selection {
                Ok(selection) => {
                    let (decision, related) = begin(&limiter, selection, &head);
                    (head, finish(decision, related).await)
                }
                Err(error) => (head, Err(Rejection::Key(error))),
            }
        }));
    }
    let (decision, related) = match rules.select(&head, &matches, Vec::new()) {
        Ok(selection) => begin(limiter, selection, &head),
        Err(error) => return Admission::Decided(head, Err(Rejection::Key(error))),
    };
    if decision.needs_redis() {
        return Admission::Waiting(Box::pin(async move { (head, finish(decision, related).await) }));
    }
    let verdict = decision.conclude().map(|receipt| Allowed::new(receipt, related));
    Admission::Decided(head, verdict.map_err(Rejection::Denied))
}

fn begin(limiter: &Limiter, selection: Selection, head: &Parts) -> (Decision, Related) {
    let shadows = selection.shadows.into_iter().map(|(limit, charge)| limiter.shadow(limit, charge));
    let related = Related { shadows: shadows.collect(), outer: head.extensions.get().cloned() };
    (limiter.begin(selection.charges), related)
}

async fn finish(decision: Decision, related: Related) -> Verdict {
    Ok(Allowed::new(decision.finish().await.map_err(Rejection::Denied)?, related))
}
