//! This job deletes the storage of released volumes. Its key is a PersistentVolume's name.

mod kept;
mod plan;
mod step;

pub use self::{
    kept::keeps_its_volume,
    plan::{node_for_delete, plan},
    step::apply,
};
