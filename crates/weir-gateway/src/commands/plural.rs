//! Numbers in sentences.

use std::fmt::Display;

/// The number with the words that agree with it, as in "1 line is" and "2 lines are".
pub(super) fn counted<N: Display + PartialEq + From<u8>>(number: N, singular: &str, plural: &str) -> String {
    let words = if number == N::from(1) { singular } else { plural };
    format!("{number} {words}")
}
