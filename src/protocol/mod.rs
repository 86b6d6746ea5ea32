//! This module calls drivers. [`driver::Driver`] is the interface, `flex` implements it, and
//! `steps` builds a volume's life cycle on it.

pub mod call;
mod concurrency;
pub mod driver;
mod error;
mod execute;
pub mod flex;
pub mod options;
pub mod redact;
pub mod reports;
pub mod steps;
mod unescape;

pub use self::error::StepError;
