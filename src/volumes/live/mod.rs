//! Live volumes. This module writes the sources that a pod declares to files on a tmpfs, and
//! updates the files whenever a source changes.

mod adopted;
mod attributes;
mod backend;
mod error;
mod inputs;
mod path;
mod payload;
mod plan;
mod projector;
mod render;
mod signal;
mod sources;
mod volume;
mod writer;

pub use self::{backend::LiveBackend, error::ProjectionError, projector::LiveSettings};
#[cfg(any(test, fuzzing))]
pub use self::{
    path::FilePath,
    payload::{File, Payload},
    render::Renderer,
};
