//! Redis as the limiter uses it, and what this instance knows without it.
//!
//! | Files | Job |
//! |---|---|
//! | `client` | Every call on a counter goes through it. |
//! | `local_state`, `answers`, `last_known`, `blocks` | What Redis last said of each counter, which the local policy starts from |
//! | `outage`, `backlog`, `adjustment`, `sender` | The usage that Redis does not have yet, and how it gets there |
//! | `unconfirmed`, `give_up` | A charge whose call had no answer, and usage that will not be sent |
//! | `counts`, `frozen`, `restore`, `block_checks`, `lifts` | What an instance puts back after Redis has lost data |
//! | `traffic` | Whether the instance is idle |
//! | `callers` | How many instances make outbound calls under one limit |

mod adjustment;
mod answers;
mod backlog;
mod block_checks;
mod blocks;
mod callers;
mod client;
mod counts;
mod frozen;
mod give_up;
mod last_known;
mod lifts;
mod local_state;
mod outage;
mod restore;
mod sender;
mod traffic;
mod unconfirmed;

#[cfg(feature = "toml")]
pub(crate) use self::client::CALLERS_DEADLINE;
pub(crate) use self::{
    adjustment::refund_of, client::Remote, last_known::Need, local_state::LocalState, outage::Doubt,
    sender::FirstTry, unconfirmed::UnconfirmedCharge,
};
