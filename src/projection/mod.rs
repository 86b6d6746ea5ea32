//! Live volumes: from a pod's declared sources to files on a tmpfs, and again on every change.

pub mod attributes;
mod downward;
mod feed;
mod inputs;
mod live;
mod objects;
mod path;
mod payload;
mod plan;
mod render;
mod signal;
mod source;
mod token;
mod writer;

use std::sync::Arc;

use kube::Client;

pub use self::live::LiveVolume;
use crate::{
    cluster::{
        events::Events,
        pods::{PodError, Pods},
    },
    host::HostError,
};

/// What the node's live volumes share.
pub struct Projector {
    pods: Pods,
    events: Events,
    objects: objects::Objects,
    /// `None` when the agent reads with its own ServiceAccount, which may mint no tokens.
    minter: Option<Client>,
    /// The most bytes that one volume may hold.
    size_cap: u64,
}

impl Projector {
    pub fn new(
        reader: Client,
        is_node: bool,
        node: &str,
        pods: Pods,
        events: Events,
        size_cap: u64,
    ) -> Arc<Self> {
        let minter = is_node.then(|| reader.clone());
        Arc::new(Self { pods, events, objects: objects::Objects::new(reader, node), minter, size_cap })
    }
}

/// No text in it holds a projected value.
#[derive(Debug, thiserror::Error)]
pub enum ProjectionError {
    #[error(transparent)]
    Attribute(#[from] attributes::AttributeError),
    #[error(transparent)]
    Pod(#[from] PodError),
    #[error(transparent)]
    Plan(#[from] plan::PlanError),
    #[error(transparent)]
    Source(#[from] source::SourceError),
    #[error(transparent)]
    Payload(#[from] payload::PayloadError),
    #[error(transparent)]
    Template(#[from] render::TemplateError),
    #[error(transparent)]
    Write(#[from] HostError),
}

impl ProjectionError {
    /// The reason of the pod's event.
    fn reason(&self) -> &'static str {
        match self {
            Self::Source(error) if error.is_absence() => "SourceMissing",
            Self::Source(_) | Self::Pod(_) => "SourceUnreadable",
            Self::Template(_) => "TemplateBroken",
            Self::Attribute(_) | Self::Plan(_) | Self::Payload(_) => "ContentRefused",
            Self::Write(_) => "WriteFailed",
        }
    }
}
