/// Servers disagree on what a request means, so a route can match in some readings of it and not others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    None,
    SomeReading,
    EveryReading,
}

impl Coverage {
    /// From whether each of the readings matches.
    pub(super) fn of(readings: impl Iterator<Item = bool>) -> Self {
        match readings.fold((false, true), |(any, all), matches| (any || matches, all && matches)) {
            (false, _) => Self::None,
            (true, false) => Self::SomeReading,
            (true, true) => Self::EveryReading,
        }
    }
}
