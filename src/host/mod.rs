//! Works with the node itself: its namespaces, mounts, processes, cgroups and disks. All `unsafe`
//! code is here.

mod architecture;
pub mod block_device;
mod bundle;
pub mod call_lock;
pub mod cgroup;
pub mod container;
pub mod container_mounts;
pub mod content;
pub mod daemon_log;
pub mod daemon_processes;
pub mod disk;
pub mod disk_set;
mod error;
pub mod files;
pub mod health;
pub mod holders;
pub mod kubelet;
pub mod loop_device;
pub mod memory;
pub mod mount;
pub mod mount_tree;
pub mod mountinfo;
pub mod namespaces;
mod oom;
pub mod ownership;
pub mod process;
pub mod root;
pub mod root_copy;
pub mod runner;
pub mod secret_files;
pub mod selinux;
pub mod superblock;
pub mod supervisor;
#[cfg(test)]
#[cfg(feature = "privileged-tests")]
pub mod testing;
mod threads;
pub mod unmount;

pub use self::{
    architecture::{architecture, kubernetes_name},
    error::{During, HostError, if_present},
    threads::{blocking, off_thread, off_thread_within},
};
