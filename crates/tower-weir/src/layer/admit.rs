//! The one step between the rules and the limiter: it starts the shadow charges, and has the rest decided.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::request::Parts;

use super::rejection::Rejection;
use crate::{
    extract::Refusal,
    limiter::{Allowed, Begun, Denied, Limiter, MaxWait, Related, Shadow},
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
pub(super) fn admit(limiter: &Limiter, rules: &Rules, head: &Parts, patience: Option<Duration>) -> Progress {
    if rules.is_empty() {
        if let Some(mistake) = rules.mistake() {
            return Progress::Decided(Err(Rejection::misuse(mistake.clone())));
        }
        limiter.problems().uncounted(Reason::NoLimits, "the layer has no rules; add a limit");
    }
    let (begun, rest) = match rules.select_now(head) {
        Ok(Selected::One(charge)) if patience.is_none() => {
            (limiter.decide_one(charge, related(Vec::new(), head)), Rest::default())
        }
        Ok(Selected::One(charge)) => {
            begin(limiter, Selection { charges: [charge].into(), ..Selection::default() }, head, patience)
        }
        Ok(Selected::Any(selection)) => begin(limiter, *selection, head, patience),
        Err(error) => return Progress::Decided(Err(error.into())),
    };
    match begun {
        Begun::Decided(decided) => Progress::Decided(rest.verdict(decided)),
        Begun::Waiting(decision) => Progress::Waiting(decision, rest),
    }
}

/// For rules with extractors or lookups. The request's head comes back with the verdict.
pub(super) async fn look_up_and_admit(limiter: Limiter, rules: Rules, mut head: Parts) -> (Parts, Verdict) {
    let (begun, rest) = match rules.select(&mut head, Occasion::Traffic, limiter.default_policy()).await {
        Ok(selection) => begin(&limiter, selection, &head, None),
        Err(error) => return (head, Err(error.into())),
    };
    (head, rest.verdict(begun.finish().await))
}

fn begin(limiter: &Limiter, selection: Selection, head: &Parts, patience: Option<Duration>) -> (Begun, Rest) {
    let Selection { charges, shadows, mut counting, mut max_waits, refusal } = selection;
    let shadows = shadows.into_iter().map(|(limit, charges)| limiter.shadow(limit, charges));
    let related = related(shadows.collect(), head);
    let mut attempt = limiter.attempt(charges);
    if let Some(patience) = patience {
        counting.clear();
        attempt.hold_at_most(patience, &mut max_waits);
    }
    let begun = if max_waits.is_empty() {
        attempt.decide(related)
    } else {
        attempt.wait(MaxWait::Each(max_waits), related)
    };
    (begun, Rest { counting, refusal })
}

fn related(shadows: Vec<Shadow>, head: &Parts) -> Related {
    Related { shadows, outer: head.extensions.get().cloned() }
}
