//! Windows that begin and end with a billing period, and not at multiples of a fixed length.

#[cfg(feature = "calendar")]
use super::calendar::Calendar;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cycle {
    /// One window starts at this time, and lasts the quota's period.
    From(u64),
    #[cfg(feature = "calendar")]
    Calendar(Calendar),
}

/// Three windows in a row, in milliseconds since the epoch. Before and after them, windows of the same
/// lengths go on, so that every time has one.
#[derive(Clone, Copy)]
pub(crate) struct Edges(pub(crate) [i64; 4]);

/// A fixed window, in milliseconds since the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Cycle {
    /// The edges around the time `at`.
    #[cfg_attr(not(feature = "calendar"), allow(unused_variables))]
    pub(crate) fn edges(self, period_ms: u64, at: u64) -> Edges {
        match self {
            Self::From(start) => Edges([-1, 0, 1, 2].map(|n| start as i64 + n * period_ms as i64)),
            #[cfg(feature = "calendar")]
            Self::Calendar(calendar) => {
                calendar.edges(at as i64).map_or_else(|| Self::From(0).edges(period_ms, at), Edges)
            }
        }
    }

    /// The tag that state format 1 gave this cycle's keys, and its number in the script. Both are part of the state format.
    pub(super) fn old_tag(self) -> Option<(&'static str, u8)> {
        match self {
            Self::From(_) => Some(("bw", 0)),
            #[cfg(feature = "calendar")]
            Self::Calendar(calendar) => calendar.old_tag(),
        }
    }
}

impl Edges {
    pub(crate) fn window(self, at: u64) -> Window {
        let at = at as i64;
        let edges = self.0;
        let index = edges[1..3].iter().filter(|&&edge| edge <= at).count();
        let length = edges[index + 1] - edges[index];
        let start = at - (at - edges[index]).rem_euclid(length);
        Window { start: start.max(0) as u64, end: (start + length) as u64 }
    }
}
