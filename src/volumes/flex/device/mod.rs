//! An attached volume's device, which the node's pods share.

pub mod disks;
pub mod inline;
pub mod release;
pub mod setup;
