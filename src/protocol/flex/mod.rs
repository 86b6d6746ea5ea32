//! This module implements the FlexVolume protocol.

pub mod arguments;
mod executable;
mod outcome;
pub mod reply;

pub use self::executable::FlexExecutable;
