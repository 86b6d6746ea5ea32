//! Works with the node itself: its namespaces, mounts, processes, cgroups and disks. All `unsafe`
//! code is here.

mod architecture;
pub mod container;
pub mod content;
pub mod disk;
mod error;
pub mod exec;
pub mod files;
pub mod folder_size;
pub mod foreign_tree;
pub mod generations;
pub mod kubelet;
pub mod mount;
pub mod process;
#[cfg(test)]
#[cfg(feature = "privileged-tests")]
pub mod testing;
mod threads;

pub use self::{
    architecture::{architecture, kubernetes_name},
    error::{During, HostError, if_present},
    threads::{blocking, off_thread, off_thread_within},
};
