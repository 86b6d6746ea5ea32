//! A pod's mount of a flex volume, from its publish to its unpublish.

pub mod folders;
pub mod origin;
pub mod publish;
pub mod refresh;
pub mod resize;
pub mod siblings;
pub mod target;
pub mod test_volume;
mod unattached;
pub mod unpublish;
pub mod uses;
