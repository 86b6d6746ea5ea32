//! Handles volumes that the usual steps cannot remove: orphans, those with a lost record, and stuck ones.

pub mod kubelet_volume_data;
pub mod orphans;
pub mod rebuild;
pub mod release;
pub mod selection;
