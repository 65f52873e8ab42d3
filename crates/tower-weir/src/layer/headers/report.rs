//! What a response has to tell its client.

use std::{cmp::Reverse, time::Duration};

use crate::{
    limiter::{Denied, Usage},
    model::Clock,
};

pub(in crate::layer) trait Usages<'a>: Iterator<Item = &'a Usage> + Clone {}
impl<'a, T: Iterator<Item = &'a Usage> + Clone> Usages<'a> for T {}

pub(in crate::layer) struct Report<'a, U> {
    pub(in crate::layer) usages: U,
    /// The denial that the response stands for, from this layer or from within it.
    pub(in crate::layer) denied: Option<&'a Denied>,
    pub(in crate::layer) clock: &'a Clock,
}

impl<'a, U: Usages<'a>> Report<'a, U> {
    /// If so, no header may say what is left or when to come back, as clients would retry on that.
    pub(super) fn can_never_fit(&self) -> bool {
        self.denied.is_some_and(|denied| denied.retry_after().is_none())
    }

    /// The one usage that there is to describe, if there is just one.
    pub(super) fn only(&self) -> Option<&'a Usage> {
        let mut usages = self.usages.clone();
        let only = usages.next().filter(|_| usages.next().is_none())?;
        let explains = |denied: &Denied| denied.longest().is_some_and(|longest| std::ptr::eq(longest, only));
        self.denied.is_none_or(|denied| explains(denied) && only.retry_after().is_some()).then_some(only)
    }

    /// The usages, with only the closest to its end of those that are `alike`.
    pub(super) fn distinct(&self, alike: fn(&Usage, &Usage) -> bool) -> impl Iterator<Item = &'a Usage> {
        let all = self.usages.clone().enumerate();
        let others = all.clone();
        let is_closest = move |&(index, usage): &(usize, &Usage)| {
            let mut others =
                others.clone().filter(|&(other_index, other)| other_index != index && alike(usage, other));
            others.all(|(other_index, other)| (closeness(usage), index) < (closeness(other), other_index))
        };
        all.filter(is_closest).map(|(_, usage)| usage)
    }
}

/// The least is the limit that is closest to its end: one that denied, then by what is left, then by
/// which takes longest to come back.
pub(super) fn closeness(usage: &Usage) -> (Reverse<Duration>, u64, Reverse<Duration>) {
    (Reverse(usage.retry_after().unwrap_or(Duration::MAX)), usage.available(), Reverse(usage.reset()))
}
