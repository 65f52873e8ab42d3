//! A shadow rule's charge, which is decided beside the request.

use std::sync::Arc;

use parking_lot::Mutex;

use super::receipt::{Receipt, SlotList};
use crate::model::Limit;

#[derive(Clone)]
pub(crate) struct Shadow {
    pub(crate) limit: Limit,
    progress: Arc<Mutex<Progress>>,
    /// Where its slots go. The request's admission takes this out.
    pub(super) slots: Option<Arc<Mutex<SlotList>>>,
}

/// The request does not wait for the decision, so its settlement can come first.
enum Progress {
    Undecided,
    SettledEarly(u64),
    Paid(Box<Receipt>),
}

impl Shadow {
    pub(crate) fn undecided(limit: Limit) -> Self {
        Self { limit, progress: Arc::new(Mutex::new(Progress::Undecided)), slots: Some(Arc::default()) }
    }

    pub(crate) fn paid(&self, mut receipt: Receipt) {
        if let Some(slots) = &self.slots {
            slots.lock().append(&mut receipt.slots);
        }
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
