//! This job is the CSI attacher. Its key is a volume's handle, since several PersistentVolumes can have one.

mod access;
mod holders;
mod lost_nodes;
mod plan;
mod step;
#[cfg(test)]
mod tests;

pub use self::{holders::metadata_of, plan::plan, step::apply};
