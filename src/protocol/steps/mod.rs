//! This module has the steps of a volume's life cycle. Each step calls the driver, checks the
//! result, and does the work that the driver does not support.

mod attach;
pub mod block;
mod device;
mod filesystem;
mod mount;
mod unmount;

pub use self::{
    attach::{attach, confirm_attached, detach, expand_volume},
    block::{grow_block, publish_block, release_block, wait_for_block},
    device::{DeviceMount, expand_filesystem, mount_device, wait_for_attach},
    filesystem::{Access, Filesystem, grow_to_device_size, mount_filesystem, plan_filesystem},
    mount::{bind_device_folder, call_mount, mount},
    unmount::{
        Cleanup, detach_mount_copies, holder_of, release, remove_mount_files, unmount,
        unmount_device, unmount_once_stored,
    },
};
