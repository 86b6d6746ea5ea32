//! This module implements flex volumes. A driver mounts each volume in Flexor's own folder, and
//! Flexor bind-mounts that folder onto the kubelet's target.

mod backend;
mod calls;
mod device;
mod heal;
mod mount;
mod rebuild;
mod tasks;

pub use self::{
    backend::FlexBackend,
    device::{
        inline::{is_retry_due, release_inline_device},
        release::{release_device, release_persistent_device},
    },
    heal::{
        diagnosis::{daemon_output, describe_fault},
        health::{check_if_in_use, watch_health},
    },
    mount::{
        folders::users_of,
        origin::OriginError,
        refresh::resume_refreshing,
        resize::{expand, find_published, measure, mounted_publications},
        test_volume::test_volume,
        unpublish::release_devices_of,
    },
    rebuild::{rebuild_devices, targets_with_folders},
    tasks::{TaskControl, detach, expire_made_markers, remove_left_secrets, run_task},
};
