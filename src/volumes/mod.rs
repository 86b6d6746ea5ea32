//! This module manages the volumes on the node.
//!
//! `table` has a row for each pod's volume and each attached device, which holds all of its state.
//! `service` has the entry points, and passes each request to a `backend`: `flex` or `live`.

mod backend;
mod budget;
mod context;
mod error;
mod feed;
mod flex;
mod jobs;
mod live;
pub mod recovery;
mod report;
pub mod request;
mod service;
pub mod table;
mod watches;

#[cfg(any(test, fuzzing))]
pub use self::live::{File, FilePath, Payload, Renderer};
pub use self::{
    budget::Budget,
    context::Context,
    error::VolumeError,
    flex::TaskControl,
    live::{LiveSettings, ProjectionError},
    service::Volumes,
    table::Table,
    watches::Watches,
};
