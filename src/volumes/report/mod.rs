//! Tells pods, the FlexNode and the commands about the node's volumes and their faults.

pub mod answers;
pub mod folders;
pub mod listing;
pub mod native;
pub mod stuck;
pub mod summary;
