//! Lets many remembered charges share one copy of their limit.

use super::limit::Limit;

const KEPT: usize = 32;

/// A plan makes a new [`Limit`] for each request. Without sharing, those copies would be most of an entry's memory.
#[derive(Default)]
pub(crate) struct Interner(Vec<Limit>);

impl Interner {
    /// Returns a shared limit that equals this one, and the bytes that keeping it adds.
    pub(crate) fn intern(&mut self, limit: &Limit) -> (Limit, usize) {
        if let Some(known) = self.0.iter().find(|known| known.is_like(limit)) {
            return (known.clone(), 0);
        }
        if self.0.len() == KEPT {
            self.0.swap_remove(fastrand::usize(..KEPT));
        }
        self.0.push(limit.clone());
        (limit.clone(), Limit::HEAP_SIZE)
    }
}
