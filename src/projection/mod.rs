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

use self::memory::{Budget, Need};
pub use self::{live::LiveVolume, memory::Charge};
use crate::{
    cluster::{
        events::Events,
        pods::{PodError, Pods},
        troubles::Troubles,
    },
    host::HostError,
    support::{Locks, metrics},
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
    budget: Budget,
    adopted: adopted::Contents,
    heavy_turns: Semaphore,
    /// By namespace.
    turns: Locks,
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
            turns: Locks::default(),
        })
    }

    /// Does one volume's work. Each namespace has one turn at a time, so another namespace's volume waits for
    /// one of its volumes at most. A large volume gets a thread that no small one waits for.
    async fn work<T>(&self, namespace: &str, is_heavy: bool, work: impl FnOnce() -> T) -> T {
        // Heavy work has a line of its own, so that a namespace's small volumes do not wait for its large ones.
        let _own_turn = self.turns.take(&format!("{namespace} {is_heavy}")).await;
        if is_heavy {
            let _turn = self.heavy_turns.acquire().await;
            return tokio::task::block_in_place(work);
        }
        let outcome = work();
        // The namespace's other volumes line up behind this one, and everything else that is ready runs first.
        tokio::task::yield_now().await;
        outcome
    }

    /// Charges a namespace for other memory that it makes the agent keep. `None` if it has no room.
    pub fn charge(&self, namespace: &str, bytes: u64) -> Option<Charge> {
        let mut charge = self.budget.of(namespace).empty_charge();
        charge.try_set(bytes, Need::Growth).ok().map(|()| charge)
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
