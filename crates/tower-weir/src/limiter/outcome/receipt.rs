//! What an admitted request has paid, and where.

use std::sync::Arc;

use super::{
    payment::Payment,
    usage::{DecidedBy, Usage},
};
use crate::{
    algorithm::Reading,
    limiter::{account::Account, engine::Engine, slots::Slot},
    model::{Charge, Limit, StoreError},
};

/// They come boxed, so that a charge without any stays small.
pub(crate) type SlotList = Vec<Box<Slot>>;

pub(crate) struct Receipt {
    pub(crate) engine: Arc<Engine>,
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
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self::starting_with(engine, None)
    }

    #[inline(always)]
    pub(crate) fn of_one(engine: Arc<Engine>, charge: Charge, reading: Reading, account: Account) -> Self {
        Self::starting_with(engine, Some(Payment::new(charge, reading, account)))
    }

    #[inline(always)]
    fn starting_with(engine: Arc<Engine>, first: Option<Payment>) -> Self {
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

    pub(crate) fn add_payment(&mut self, charge: Charge, reading: Reading, account: Account) {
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

    /// Settles the limit of this `name`, or all.
    pub(crate) fn settle(&self, name: Option<&str>, cost: u64) {
        for payment in self.named(name) {
            payment.settle(&self.engine, cost);
        }
    }

    pub(crate) fn refund_billing_periods(&self) {
        for payment in self.named(None).filter(|payment| payment.usage.charge.quota().follows_a_bill()) {
            payment.settle(&self.engine, 0);
        }
    }

    /// Settles as [`settle`](Self::settle) does, at once. Each future gives how one counter then stands.
    pub(super) fn settle_and_watch<'a>(
        &'a self,
        name: Option<&'a str>,
        cost: u64,
    ) -> Vec<impl Future<Output = Result<Usage, StoreError>> + use<'a>> {
        let watch = |payment: &'a Payment| {
            let settling = payment.settle(&self.engine, cost);
            let charge = payment.usage.charge.clone().cost(cost);
            async move {
                let reading = self.engine.settled(&charge, &payment.account, settling).await?;
                Ok(Usage::new(charge, reading, &payment.account))
            }
        };
        self.named(name).map(watch).collect()
    }

    pub(super) fn into_payments(self) -> impl Iterator<Item = Payment> {
        self.first.into_iter().chain(self.others)
    }

    pub(super) fn named(&self, name: Option<&str>) -> impl Iterator<Item = &Payment> {
        self.first
            .iter()
            .chain(&self.others)
            .filter(move |payment| name.is_none_or(|name| name == payment.usage.limit().name()))
    }
}
