//! A shadow rule's charge, which is decided beside the request.

use std::sync::Arc;

use parking_lot::Mutex;

use super::receipt::Receipt;
use crate::{
    limiter::{
        decide::{Decision, Purpose},
        engine::Engine,
        settle::{Priority, outbox},
    },
    model::{Charge, Limit},
    observe::{Outcome, Reason},
};

#[derive(Clone)]
pub(crate) struct Shadow {
    pub(crate) limit: Limit,
    progress: Arc<Mutex<Progress>>,
}

/// The request does not wait for the decision, so its settlement can come first.
enum Progress {
    Undecided,
    SettledEarly(u64),
    Paid(Box<Receipt>),
}

impl Shadow {
    /// Decides `charge` once it is known, unless the outbox is too full.
    pub(crate) fn start(
        engine: &Arc<Engine>,
        limit: Limit,
        charge: impl Future<Output = Option<Charge>> + Send + 'static,
    ) -> Self {
        let shadow = Self { limit, progress: Arc::new(Mutex::new(Progress::Undecided)) };
        let Some(ticket) = engine.outbox.admit(Priority::Optional) else {
            shadow.limit.decisions().count(true, Outcome::Dropped);
            let detail =
                format_args!("limit {:?}: too much background work waits for Redis", shadow.limit.name());
            engine.problems.uncounted(Reason::ShadowDropped, detail);
            return shadow;
        };
        let (engine, own) = (engine.clone(), shadow.clone());
        let decide = async move {
            let charges = charge.await.into_iter().map(|charge| engine.overridden(charge)).collect();
            if let Ok(receipt) = Decision::begin(engine, charges, Purpose::Shadow).finish().await {
                own.paid(receipt);
            }
            drop(ticket);
        };
        outbox::start(decide, || None);
        shadow
    }

    fn paid(&self, receipt: Receipt) {
        let mut progress = self.progress.lock();
        match *progress {
            Progress::SettledEarly(cost) => receipt.settle(None, cost),
            _ => *progress = Progress::Paid(Box::new(receipt)),
        }
    }

    pub(crate) fn settle(&self, cost: u64) {
        let mut progress = self.progress.lock();
        match &*progress {
            Progress::Undecided => *progress = Progress::SettledEarly(cost),
            Progress::SettledEarly(_) => {}
            Progress::Paid(receipt) => receipt.settle(None, cost),
        }
    }
}
