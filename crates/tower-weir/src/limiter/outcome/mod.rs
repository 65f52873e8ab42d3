//! What a decision gives its caller: an [`Allowed`] with its `receipt`, or a [`Denied`].

mod allowed;
mod denied;
mod receipt;
mod reservation;
mod usage;

pub(crate) use self::{
    allowed::Related,
    receipt::{Receipt, Shadow, Which},
};
pub use self::{
    allowed::{Allowed, Permit},
    denied::Denied,
    reservation::Reservation,
    usage::{DecidedBy, Usage},
};
