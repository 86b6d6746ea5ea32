//! Live volumes: from a pod's declared sources to files on a tmpfs, and again on every change.

mod adopted;
pub mod attributes;
mod downward;
mod feed;
mod inputs;
mod live;
mod memory;
mod objects;
mod path;
mod payload;
mod plan;
mod render;
mod signal;
mod source;
mod token;
mod writer;

use std::sync::{Arc, LazyLock};

use kube::Client;
use tokio::sync::Semaphore;

pub use self::live::LiveVolume;
use self::memory::Budget;
use crate::{
    cluster::{
        events::Events,
        pods::{PodError, Pods},
        troubles::Troubles,
    },
    host::HostError,
    support::metrics,
};

/// How many large volumes are worked on at once. Each takes a thread, and up to a size cap of memory.
const HEAVY_TURNS: usize = 2;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Limits {
    /// What one volume may hold.
    pub volume: u64,
    /// What all of them, and their sources, may take.
    pub node: u64,
}

/// What the node's live volumes share.
pub struct Projector {
    pods: Pods,
    events: Events,
    troubles: Troubles,
    objects: objects::Objects,
    /// `None` when the agent reads with its own ServiceAccount, which may mint no tokens.
    minter: Option<Client>,
    /// The most bytes that one volume may hold.
    size_cap: u64,
    budget: Arc<Budget>,
    adopted: adopted::Contents,
    heavy_turns: Semaphore,
}

impl Projector {
    pub fn new(
        reader: Client,
        is_node: bool,
        node: &str,
        pods: Pods,
        events: Events,
        troubles: Troubles,
        limits: Limits,
    ) -> Arc<Self> {
        let budget = Budget::new(limits.node);
        let read = budget.clone();
        metrics::gauge("live_memory_bytes", "What live volumes and their sources take", move || {
            vec![(vec![], read.used())]
        });
        metrics::gauge("live_memory_limit_bytes", "What they may take", move || vec![(vec![], limits.node)]);
        LazyLock::force(&metrics::UPDATE_DURATIONS);
        Arc::new(Self {
            pods,
            events,
            troubles,
            minter: is_node.then(|| reader.clone()),
            objects: objects::Objects::new(reader, node, budget.clone()),
            size_cap: limits.volume,
            adopted: adopted::Contents::new(budget.clone()),
            budget,
            heavy_turns: Semaphore::new(HEAVY_TURNS),
        })
    }

    /// Does a large volume's work in its turn, and on a thread that no small one waits for.
    async fn work<T>(&self, is_heavy: bool, work: impl FnOnce() -> T) -> T {
        if !is_heavy {
            return work();
        }
        let _turn = self.heavy_turns.acquire().await;
        tokio::task::block_in_place(work)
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
    Memory(#[from] memory::OverBudget),
    #[error(transparent)]
    Write(#[from] HostError),
}

impl ProjectionError {
    /// The reason of the pod's event.
    fn reason(&self) -> &'static str {
        match self {
            Self::Memory(_) | Self::Source(source::SourceError::Memory(_)) => "LiveMemoryFull",
            Self::Source(error) if error.is_absence() => "SourceMissing",
            Self::Source(_) | Self::Pod(_) => "SourceUnreadable",
            Self::Template(_) => "TemplateBroken",
            Self::Attribute(_) | Self::Plan(_) | Self::Payload(_) => "ContentRefused",
            Self::Write(_) => "WriteFailed",
        }
    }
}
