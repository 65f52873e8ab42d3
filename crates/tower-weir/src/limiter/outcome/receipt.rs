//! What an admitted request has paid under each limit, until that is settled.

use std::{mem::discriminant, sync::Arc};

use parking_lot::Mutex;

use super::usage::{DecidedBy, Usage};
use crate::{
    algorithm::Reading,
    limiter::{
        account::Account,
        engine::{Engine, Settling},
        resolved::ResolvedCharge,
        slots::Slot,
    },
    model::{Algorithm, Limit, LocalArc, StoreError},
};

/// They come boxed, so that a charge without any stays small.
pub(crate) type SlotList = Vec<Box<Slot>>;

/// Which of a request's limits a call is for, by name.
#[derive(Clone, Copy)]
pub(crate) enum Which<'a> {
    All,
    One(&'a str),
    Several(&'a [String]),
}

impl Which<'_> {
    pub(super) fn has(self, limit: &Limit) -> bool {
        match self {
            Self::All => true,
            Self::One(name) => name == limit.name(),
            Self::Several(names) => names.iter().any(|name| name == limit.name()),
        }
    }
}

pub(crate) struct Receipt {
    pub(crate) engine: LocalArc<Engine>,
    /// Most requests make one payment. Apart from the list, the compiler can build it where it is kept.
    first: Option<Payment>,
    others: Vec<Payment>,
    /// These are freed when the receipt is dropped.
    pub(crate) slots: SlotList,
    /// The limits that were unlimited, or failed open.
    unpaid: Vec<Limit>,
    any_failed_open: bool,
    /// The first failure that sent a charge to its policy.
    pub(crate) error: Option<StoreError>,
    pub(crate) is_in_doubt: bool,
}

impl Receipt {
    pub(crate) fn new(engine: LocalArc<Engine>) -> Self {
        Self::starting_with(engine, None)
    }

    #[inline(always)]
    pub(crate) fn of_one(
        engine: LocalArc<Engine>,
        charge: ResolvedCharge,
        reading: Reading,
        account: Account,
    ) -> Self {
        Self::starting_with(engine, Some(Payment::new(charge, reading, account)))
    }

    #[inline(always)]
    fn starting_with(engine: LocalArc<Engine>, first: Option<Payment>) -> Self {
        Self {
            engine,
            first,
            others: Vec::new(),
            slots: Vec::new(),
            unpaid: Vec::new(),
            any_failed_open: false,
            error: None,
            is_in_doubt: false,
        }
    }

    pub(crate) fn add_payment(&mut self, charge: ResolvedCharge, reading: Reading, account: Account) {
        let payment = Payment::new(charge, reading, account);
        match self.first {
            None => self.first = Some(payment),
            Some(_) => self.others.push(payment),
        }
    }

    pub(crate) fn add_unpaid(&mut self, limit: Limit, failed_open: bool) {
        self.unpaid.push(limit);
        self.any_failed_open |= failed_open;
    }

    pub(crate) fn usages(&self) -> impl Iterator<Item = &Usage> + Clone {
        self.first.iter().chain(&self.others).map(|payment| &payment.usage)
    }

    pub(crate) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.usages().map(Usage::limit).chain(&self.unpaid)
    }

    /// The least exact of the things that decided the charges.
    pub(crate) fn decided_by(&self) -> DecidedBy {
        if self.any_failed_open {
            return DecidedBy::FailurePolicy;
        }
        self.usages().map(Usage::decided_by).max_by_key(|by| *by as u8).unwrap_or(DecidedBy::Local)
    }

    pub(crate) fn settle(&self, which: Which<'_>, cost: u64) {
        for payment in self.named(which) {
            payment.settle(&self.engine, cost);
        }
    }

    /// Lets the estimates that are not settled stand. Only thresholds need to know of that.
    #[inline]
    pub(crate) fn close(&self) {
        for payment in self.named(Which::All).filter(|payment| !payment.usage.limit().thresholds().is_empty())
        {
            payment.close(&self.engine);
        }
    }

    /// A request whose caller has gone before its answer was never served, so it must not be on an invoice.
    pub(crate) fn refund_unserved(&self) {
        for payment in
            self.named(Which::All).filter(|payment| payment.usage.charge.quota().is_billing_period())
        {
            payment.settle(&self.engine, 0);
        }
    }

    /// Settles at once, as [`settle`](Self::settle) does. Each future returns one counter's usage afterwards.
    pub(super) fn settle_and_watch<'a>(
        &'a self,
        which: Which<'a>,
        cost: u64,
    ) -> Vec<impl Future<Output = Result<Usage, StoreError>> + use<'a>> {
        let watch = |payment: &'a Payment| {
            let settling = payment.settle(&self.engine, cost);
            let charge = payment.usage.charge.clone().with_cost(cost);
            async move {
                let reading = self.engine.settled(&charge, &payment.account, settling).await?;
                Ok(Usage::new(charge, reading, &payment.account))
            }
        };
        self.named(which).map(watch).collect()
    }

    pub(super) fn into_payments(self) -> impl Iterator<Item = Payment> {
        self.first.into_iter().chain(self.others)
    }

    pub(super) fn named(&self, which: Which<'_>) -> impl Iterator<Item = &Payment> {
        self.first.iter().chain(&self.others).filter(move |payment| which.has(payment.usage.limit()))
    }
}

/// After this many extensions, a long stream's further ones are merged, which bounds the memory. A refund then treats
/// all the merged units as part of the latest extension.
const EXTENSIONS_APART: usize = 32;

pub(super) struct Payment {
    pub(super) usage: Usage,
    pub(super) account: Account,
    /// The payments that have extended this one. It is `None` once the payment is settled.
    extensions: Mutex<Option<Vec<Payment>>>,
}

impl Payment {
    #[inline(always)]
    pub(super) fn new(charge: ResolvedCharge, reading: Reading, account: Account) -> Self {
        Self {
            usage: Usage::new(charge, reading, &account),
            account,
            extensions: Mutex::new(Some(Vec::new())),
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.extensions.lock().is_none()
    }

    /// Adds a payment for the same request. If the request has been settled meanwhile, the new payment is refunded.
    pub(super) fn extend(&self, engine: &Engine, more: Self) {
        let mut extensions = self.extensions.lock();
        let Some(extensions) = &mut *extensions else {
            more.settle(engine, 0);
            return;
        };
        let is_long = extensions.len() >= EXTENSIONS_APART;
        match extensions.last_mut().filter(|last| is_long && last.is_like(&more)) {
            Some(Self { usage, .. }) => {
                let credits_taken = usage.reading.credits_taken + more.usage.reading.credits_taken;
                usage.charge = more.usage.charge.clone().with_cost(usage.cost() + more.usage.cost());
                usage.reading = Reading { credits_taken, ..more.usage.reading };
            }
            None => extensions.push(more),
        }
    }

    /// Corrects it and its extensions to the real `cost`, once. A refund undoes the latest first.
    pub(super) fn settle(&self, engine: &Engine, cost: u64) -> Settling {
        let Some(extensions) = self.extensions.lock().take() else { return Settling::Unneeded };
        let all = || std::iter::once(self).chain(&extensions);
        let mut paid = all().map(|one| u128::from(one.usage.cost())).sum::<u128>();
        let mut left = cost;
        let mut last = Settling::Unneeded;
        for Self { usage, account, .. } in all().rev() {
            paid -= u128::from(usage.cost());
            let own = u128::from(left).saturating_sub(paid) as u64;
            left -= own;
            match engine.settle(&usage.charge, &usage.reading, account, own) {
                Settling::Unneeded => {}
                settling => last = settling,
            }
            if own < usage.cost() {
                engine.queues.wake(&usage.charge);
            }
        }
        // If Redis has to be told, its answer is what counts.
        if !matches!(last, Settling::Sent(_)) {
            let Self { usage, account, .. } = extensions.last().unwrap_or(self);
            engine.note_final(&usage.charge, &usage.reading, account);
        }
        last
    }

    pub(super) fn close(&self, engine: &Engine) {
        if let Some(extensions) = self.extensions.lock().take() {
            let Self { usage, account, .. } = extensions.last().unwrap_or(self);
            engine.note_final(&usage.charge, &usage.reading, account);
        }
    }

    /// Whether a settlement of the two would go to the same place.
    fn is_like(&self, other: &Self) -> bool {
        let quota = self.usage.charge.quota();
        let window = |one: &Self| {
            (quota.algorithm() == Algorithm::FixedWindow).then(|| quota.window(one.usage.reading.refund_tag))
        };
        discriminant(&self.account) == discriminant(&other.account)
            && !matches!(self.account, Account::Unconfirmed(_))
            && self.usage.limit().is_like(other.usage.limit())
            && window(self) == window(other)
    }
}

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
            Progress::SettledEarly(cost) => receipt.settle(Which::All, cost),
            _ => *progress = Progress::Paid(Box::new(receipt)),
        }
    }

    pub(crate) fn settle(&self, cost: u64) {
        let mut progress = self.progress.lock();
        match &*progress {
            Progress::Undecided => *progress = Progress::SettledEarly(cost),
            Progress::SettledEarly(_) => {}
            Progress::Paid(receipt) => receipt.settle(Which::All, cost),
        }
    }
}
