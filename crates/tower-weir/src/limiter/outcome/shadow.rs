//! A shadow rule's charge, which is decided beside the request.

use std::sync::Arc;

use parking_lot::Mutex;

use super::receipt::Receipt;
use crate::model::Limit;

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
    pub(crate) fn undecided(limit: Limit) -> Self {
        Self { limit, progress: Arc::new(Mutex::new(Progress::Undecided)) }
    }

    pub(crate) fn paid(&self, receipt: Receipt) {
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
