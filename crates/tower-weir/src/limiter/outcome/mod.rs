//! What a decision gives its caller: an [`Allowed`] with its `receipt`, or a [`Denied`].

mod allowed;
mod denied;
mod payment;
mod permit;
mod receipt;
mod reservation;
mod shadow;
mod usage;

pub use self::{
    allowed::Allowed,
    denied::Denied,
    permit::Permit,
    reservation::Reservation,
    usage::{DecidedBy, Usage},
};
pub(crate) use self::{allowed::Related, receipt::Receipt, shadow::Shadow};
