//! This module manages the volumes on the node.
//!
//! `table` has a row for each pod's volume and each attached device, which holds all of its state.
//! `service` has the entry points, and passes each request to a `backend`: `flex` or `live`.

mod answers;
mod backend;
mod budget;
mod call_log;
mod context;
pub mod entry;
mod error;
mod feed;
mod flex;
mod jobs;
mod kubelet_volume_data;
mod listing;
mod live;
mod native;
mod orphans;
mod rebuild;
mod release;
pub mod request;
mod row;
pub mod selection;
mod service;
mod stuck;
mod summary;
mod table;
mod watches;

#[cfg(any(test, fuzzing))]
pub use self::live::{File, FilePath, Payload, Renderer};
pub use self::{
    budget::Budget,
    context::Context,
    error::VolumeError,
    live::{LiveSettings, ProjectionError},
    service::Volumes,
    table::Table,
    watches::Watches,
};
