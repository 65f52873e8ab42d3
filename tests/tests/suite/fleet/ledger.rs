//! A plain list of all that was charged to one counter, and how sure each entry is.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    InRedis,
    /// This instance has it, and must bring it to Redis.
    Owed(usize),
    /// It may be in Redis or not, and the caller was told so or had gone.
    InDoubt,
    /// It was admitted in an outage, under an algorithm that lets that go.
    Local,
}

/// The units are negative for a refund.
#[derive(Debug, Default)]
pub struct Ledger(pub Vec<(i64, Fate)>);

impl Ledger {
    /// The least that Redis can hold now.
    pub fn least(&self) -> i64 {
        self.sum(|units, fate| fate == Fate::InRedis || units < 0)
    }

    /// The most that the client can have used.
    pub fn most(&self) -> i64 {
        self.sum(|units, fate| fate == Fate::InRedis || units > 0)
    }

    pub fn refunds_under_way(&self) -> i64 {
        -self.sum(|units, fate| fate != Fate::InRedis && units < 0)
    }

    /// Gives what an instance owes another `fate`, and says how many units that charges.
    pub fn resolve(&mut self, instance: usize, fate: Fate) -> i64 {
        let charged = self.sum(|units, fate| fate == Fate::Owed(instance) && units > 0);
        self.0.iter_mut().filter(|entry| entry.1 == Fate::Owed(instance)).for_each(|entry| entry.1 = fate);
        charged
    }

    /// What has not reached Redis for certain may come before the reset or after it.
    pub fn reset(&mut self) {
        self.0.retain(|(_, fate)| !matches!(fate, Fate::InRedis | Fate::Local));
        self.0.iter_mut().for_each(|entry| entry.1 = Fate::InDoubt);
    }

    fn sum(&self, counts: impl Fn(i64, Fate) -> bool) -> i64 {
        self.0.iter().filter(|(units, fate)| counts(*units, *fate)).map(|(units, _)| units).sum()
    }
}
