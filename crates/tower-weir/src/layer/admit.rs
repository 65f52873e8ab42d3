//! The one step between the rules and the limiter: it starts the shadow charges, and has the rest decided.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::{rejection::Rejection, shared::Shared};
use crate::{
    extract::Refusal,
    limiter::{Allowed, Begun, Denied, MaxWait, Related, ResolvedCharges, Shadow},
    model::Charges,
    observe::Reason,
    rules::{Counting, Occasion, Rules, Selected, Selection},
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

/// What a verdict needs besides the limiter's decision.
#[derive(Default)]
pub(super) struct Rest {
    counting: Vec<Counting>,
    refusal: Option<Refusal>,
}

impl Rest {
    pub(super) fn verdict(self, decided: Result<Allowed, Denied>) -> Verdict {
        Ok(Pass { allowed: decided?, counting: self.counting, refusal: self.refusal })
    }
}

pub(super) enum Progress {
    Decided(Verdict),
    Waiting(BoxFuture<'static, Result<Allowed, Denied>>, Rest),
}

/// For rules that have nothing to wait for.
pub(super) fn admit(shared: &Arc<Shared>, rules: &Rules, head: &Parts) -> Progress {
    let limiter = &shared.limiter;
    if rules.is_empty() {
        if let Some(mistake) = rules.mistake() {
            return Progress::Decided(Err(Rejection::misuse(mistake.clone())));
        }
        limiter.problems().uncounted(Reason::NoLimits, "the layer has no rules; add a limit");
    }
    let (begun, rest) = match rules.select_now(head) {
        Ok(Selected::One(charge)) if shared.patience.is_none() => {
            (limiter.decide_one(charge, related(Vec::new(), head)), Rest::default())
        }
        Ok(Selected::One(charge)) => {
            begin(shared, Selection { charges: [charge].into(), ..Selection::default() }, head)
        }
        Ok(Selected::Any(selection)) => begin(shared, *selection, head),
        Err(error) => return Progress::Decided(Err(error.into())),
    };
    match begun {
        Begun::Decided(decided) => Progress::Decided(rest.verdict(decided)),
        Begun::Waiting(decision) => Progress::Waiting(decision, rest),
    }
}

/// For rules with extractors or lookups, and for a limiter that has been idle. The request's head comes back with the verdict.
pub(super) async fn look_up_and_admit(
    shared: Arc<Shared>,
    rules: Rules,
    mut head: Parts,
) -> (Parts, Verdict) {
    let (begun, rest) =
        match rules.select(&mut head, Occasion::Traffic, shared.limiter.default_policy()).await {
            Ok(selection) => {
                if !selection.charges.is_empty() {
                    shared.limiter.wake().await;
                }
                begin(&shared, selection, &head)
            }
            Err(error) => return (head, Err(error.into())),
        };
    (head, rest.verdict(begun.finish().await))
}

fn begin(shared: &Arc<Shared>, selection: Selection, head: &Parts) -> (Begun, Rest) {
    let Selection { charges, shadows, mut counting, mut max_waits, refusal } = selection;
    let shadows = shadows.into_iter().map(|(limit, charges)| shared.limiter.shadow(limit, charges));
    let related = related(shadows.collect(), head);
    let terms =
        (!max_waits.is_empty()).then(|| terms(shared.clone(), charges.clone(), head.clone(), &max_waits));
    let mut attempt = shared.limiter.attempt(charges);
    if let Some(patience) = shared.patience {
        counting.clear();
        attempt.hold_at_most(patience, &mut max_waits);
    }
    let begun = match terms {
        None => attempt.decide(related),
        Some(terms) => attempt.wait(terms, MaxWait::Each(max_waits), related),
    };
    (begun, Rest { counting, refusal })
}

/// Gives a waiting request's charges under the rules and overrides of the moment.
fn terms(
    shared: Arc<Shared>,
    charges: Charges,
    head: Parts,
    max_waits: &[(usize, Duration)],
) -> impl Fn() -> ResolvedCharges + use<> {
    let max_waits = max_waits.to_vec();
    move || {
        let rules = shared.rules.load();
        let mut attempt =
            shared.limiter.attempt(charges.iter().map(|one| rules.requote(one, &head)).collect());
        if let Some(patience) = shared.patience {
            attempt.hold_at_most(patience, &mut max_waits.clone());
        }
        attempt.charges
    }
}

fn related(shadows: Vec<Shadow>, head: &Parts) -> Related {
    Related { shadows, outer: head.extensions.get().cloned() }
}
