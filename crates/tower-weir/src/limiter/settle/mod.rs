//! Corrects a charge after the fact.

pub(crate) mod settlement;

pub(crate) use self::settlement::Settling;
