//! This module implements flex volumes. A driver mounts each volume in Flexor's own folder, and
//! Flexor bind-mounts that folder onto the kubelet's target.

mod backend;
mod calls;
mod device_release;
mod device_setup;
mod diagnosis;
mod disks;
mod folders;
mod heal;
mod health;
mod inline_device;
mod operations;
mod origin;
mod provisioning;
mod publish;
mod rebuild;
mod refresh;
mod resize;
mod siblings;
mod target;
mod test_volume;
mod unpublish;

pub use self::{
    backend::FlexBackend,
    device_release::{release_device, release_persistent_device},
    diagnosis::{daemon_output, describe_fault},
    folders::users_of,
    health::{check_if_in_use, watch_health},
    inline_device::{is_retry_due, release_inline_device},
    operations::perform,
    origin::OriginError,
    provisioning::{expire_made_markers, remove_left_secrets, run_task},
    rebuild::{rebuild_devices, targets_with_folders},
    refresh::resume_refreshing,
    resize::{expand, find_published, measure, mounted_publications},
    test_volume::test_volume,
    unpublish::release_devices_of,
};
