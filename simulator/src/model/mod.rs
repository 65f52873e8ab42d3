//! A plain model of what Redis should hold. It shares no code with the limiter, and favours clarity over speed.
//!
//! All times are milliseconds since the epoch.

mod billing;
mod quota;
mod rate;
mod slots;
mod store;

pub use self::{
    billing::{Balance, Restoration},
    quota::{Algorithm, Counter, Name, Quota, Tenant},
    rate::{LATEST, Rate},
    slots::{Statement, tenant_fits},
    store::{Answer, Store},
};
