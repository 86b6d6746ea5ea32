//! This module implements flex volumes. A driver mounts each volume in Flexor's own folder, and
//! Flexor bind-mounts that folder onto the kubelet's target.

mod backend;
mod calls;
mod copy;
mod device;
mod heal;
mod mount;
mod moving;
mod rebuild;
mod space;
mod tasks;

pub use self::{
    backend::FlexBackend,
    copy::{CopyFailure, Turns, end_left_pauses, is_for_copier},
    device::{
        release::{release_device, release_persistent_device},
        self_attached::{is_retry_due, release_self_attached_device},
    },
    heal::{
        diagnosis::{daemon_output, describe_fault},
        health::{check_if_in_use, watch_health},
    },
    mount::{
        folders::users_of,
        origin::OriginError,
        refresh::resume_refreshing,
        resize::{check_same_mode, expand, find_published},
        test_volume::test_volume,
        unpublish::release_devices_of,
        uses::keep_uses_recorded,
    },
    moving::{MoveFailure, custody::wait_for_handover},
    rebuild::{rebuild_devices, targets_with_folders},
    space::{
        capacity::report_capacity,
        reserved::keep_reserved,
        usage::{Space, for_kubelet, keep_measuring},
    },
    tasks::{Done, TaskControl, detach, expire_made_markers, remove_left_secrets, run_task},
};
