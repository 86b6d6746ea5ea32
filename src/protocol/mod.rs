//! This module calls drivers. [`driver::Driver`] is the interface, `flex` and `commands`
//! implement it, and `steps` builds a volume's life cycle on it.

pub mod call;
pub mod commands;
mod concurrency;
pub mod driver;
mod error;
mod execute;
pub mod flex;
mod open;
pub mod options;
pub mod probe;
pub mod reports;
pub mod steps;

pub use self::{error::StepError, open::open};
