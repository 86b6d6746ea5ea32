//! An attached volume's device, which the node's pods share.

pub mod disks;
pub mod release;
pub mod self_attached;
pub mod setup;
