//! The script's result, as `prelude.lua` states it.

use redis::Value;

use crate::{
    algorithm::{Balance, Moment, Portion, Reading},
    model::Bounds,
    store::{Answer, Operation},
};

pub(super) struct Rows<'a> {
    numbers: &'a [[u8; 8]],
    /// What the script said about the last bad key.
    pub(super) problem: &'a [u8],
}

/// One charge of some equal requests.
#[derive(Clone, Copy)]
pub(super) struct Asked<'a> {
    pub(super) operation: Operation,
    pub(super) bounds: &'a Bounds,
    pub(super) cost: u64,
    /// Set for a fair charge.
    pub(super) weight: Option<u32>,
}

pub(super) struct BadKey;

impl<'a> Rows<'a> {
    pub(super) fn new(reply: &'a Value) -> Option<Self> {
        let (rows, problem) = match (reply, reply.as_sequence()) {
            (Value::BulkString(rows), _) => (rows, &[][..]),
            (_, Some([Value::BulkString(rows), Value::BulkString(problem)])) => (rows, &problem[..]),
            _ => return None,
        };
        Some(Self { numbers: rows.as_chunks().0, problem })
    }

    /// Puts the charge's reading first in each of the requests' `answers`. Gives `None` if the rows are not the script's.
    pub(super) fn read(
        &mut self,
        asked: Asked<'_>,
        mut answers: &mut [Answer],
    ) -> Option<Result<(), BadKey>> {
        while !answers.is_empty() {
            let [admitted, row @ ..] = self.take::<5>()?;
            if admitted < 0.0 {
                return Some(Err(BadKey));
            }
            // A row that admits none holds for all the requests that are left.
            let (is_admitted, covered) = (admitted >= 1.0, answers.len());
            let (covered, rest) =
                answers.split_at_mut_checked(if is_admitted { admitted as usize } else { covered })?;
            covered.iter_mut().for_each(|answer| answer.admitted = is_admitted);
            if asked.bounds.quota.follows_a_bill() {
                asked.bill(row, self.take()?, covered);
            } else if is_admitted {
                asked.admitted(row, covered);
            } else {
                asked.rest(row, covered);
            }
            if let Some(weight) = asked.weight {
                asked.share(self.take()?, weight, covered);
            }
            answers = rest;
        }
        Some(Ok(()))
    }

    fn take<const N: usize>(&mut self) -> Option<[f64; N]> {
        let (taken, rest) = self.numbers.split_first_chunk::<N>()?;
        self.numbers = rest;
        Some(taken.map(f64::from_le_bytes))
    }
}

/// The script never gives a number near this bound. It keeps later sums from overflowing on a damaged reply.
fn whole(number: f64) -> u64 {
    (number as u64).min(1 << 53)
}

impl Asked<'_> {
    /// The row is as the last of its requests saw the counter, and each before it saw more left.
    fn admitted(self, row: [f64; 4], answers: &mut [Answer]) {
        let [remaining, reset, delay, mark] = row.map(whole);
        let mut reading = Reading { remaining, reset, delay, mark, taken: self.cost, ..Reading::default() };
        for answer in answers.iter_mut().rev() {
            answer.readings.insert(0, reading);
            reading.remaining += self.cost;
        }
    }

    fn rest(self, row: [f64; 4], answers: &mut [Answer]) {
        let ([used, reset, retry, blocked], burst) = (row.map(whole), self.bounds.quota.burst());
        let retry = if row[2] < 0.0 { Reading::NEVER } else { retry };
        let reading = Reading { reset, retry, blocked, ..Reading::default() }.with_used(used, burst);
        if self.operation != Operation::Force {
            return answers.iter_mut().for_each(|answer| answer.readings.insert(0, reading));
        }
        // Each of equal forced charges gets its own part of their sum. Their row has the usage before them as its `retry`.
        let (mut before, count) = (retry.min(used), answers.len());
        for (number, answer) in (1..).zip(answers) {
            let used = if number == count { used } else { used.min(before + self.cost) };
            answer
                .readings
                .insert(0, Reading { retry: 0, taken: used - before, ..reading }.with_used(used, burst));
            before = used;
        }
    }

    /// Turns the pool's readings into the tenant's. The row is as the last of its requests left the tenant.
    fn share(self, [used, fades_in, is_short]: [f64; 3], weight: u32, answers: &mut [Answer]) {
        let mut portion = Portion { used, fades_in, weight };
        for answer in answers.iter_mut().rev() {
            let takes = answer.admitted || self.operation == Operation::Force;
            if let Some(reading) = answer.readings.first_mut() {
                *reading = portion.reading(*reading, &self.bounds.quota, is_short > 0.0);
            }
            portion.used -= if takes { self.cost as f64 } else { 0.0 };
        }
    }

    /// The row has the balance before all its requests and after them, and the steps between follow from the quota.
    fn bill(self, row: [f64; 4], more: [f64; 3], answers: &mut [Answer]) {
        let ([used, window_left, at, blocked], [credits_spent, had, had_spent]) =
            (row.map(whole), more.map(whole));
        let (last, moment, count) =
            (Balance { used, credits_spent }, Moment { at, window_left, blocked }, answers.len());
        let mut before = Balance { used: had, credits_spent: had_spent };
        for (number, answer) in (1..).zip(answers) {
            let takes = answer.admitted || self.operation == Operation::Force;
            let after =
                if takes && number < count { before.after(&self.bounds.quota, self.cost) } else { last };
            let reading = match self.operation {
                Operation::Spent(_) => Reading { used, ..Reading::default() },
                _ if takes => after.reading(before, self.bounds, moment, None),
                _ => after.reading(after, self.bounds, moment, Some(self.cost)),
            };
            answer.readings.insert(0, reading);
            before = after;
        }
    }
}
