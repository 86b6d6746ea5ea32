//! Defines the errors that prevent a live volume from being mounted or updated.

use super::{
    attributes::AttributeError,
    payload::PayloadError,
    render::TemplateError,
    sources::{PlanError, SourceError},
};
use crate::{cluster::pod_store::PodError, host::HostError, volumes::budget::OverBudget};

/// The messages of these errors never contain a projected value.
#[derive(Debug, thiserror::Error)]
pub enum ProjectionError {
    #[error(transparent)]
    Attribute(#[from] AttributeError),
    #[error(transparent)]
    Pod(#[from] PodError),
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Payload(#[from] PayloadError),
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Memory(#[from] OverBudget),
    #[error(transparent)]
    Write(#[from] HostError),
}

impl ProjectionError {
    /// Returns the `reason` for the event on the pod.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Memory(_) | Self::Source(SourceError::Memory(_)) => "LiveMemoryFull",
            Self::Source(error) if error.is_absence() => "SourceMissing",
            Self::Source(_) | Self::Pod(_) => "SourceUnreadable",
            Self::Template(_) => "TemplateBroken",
            Self::Attribute(_) | Self::Plan(_) | Self::Payload(_) => "ContentRefused",
            Self::Write(_) => "WriteFailed",
        }
    }
}
