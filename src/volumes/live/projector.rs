//! Holds the state that the node's live volumes share, and limits how many of them do work at the
//! same time.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;

use super::{adopted, sources::FeedContext};
use crate::{
    support::{Locks, lock},
    telemetry::metrics,
    volumes::{context::Context, watches::Watches},
};

/// How many large volumes are processed at once. Each uses a thread, and memory up to the size cap.
const MAX_HEAVY_JOBS: usize = 2;
/// How long small volumes work before they let other tasks run. A yield costs about as much as one
/// update, so it does not follow every update.
const TIME_SLICE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct LiveSettings {
    /// The most bytes that one volume may hold.
    pub size_cap: u64,
    /// False when the agent reads with its own ServiceAccount, which is not allowed to create
    /// tokens.
    pub reads_as_node: bool,
}

pub struct Projector {
    pub cx: Arc<Context>,
    pub feeds: FeedContext,
    pub size_cap: u64,
    pub adopted: adopted::Contents,
    heavy_permits: Semaphore,
    /// Each namespace has one lock for light work and one for heavy work.
    namespace_locks: Locks,
    last_yield: Mutex<Instant>,
}

impl Projector {
    pub fn new(cx: Arc<Context>, settings: LiveSettings) -> Self {
        LazyLock::force(&metrics::UPDATE_DURATIONS);
        Self {
            feeds: FeedContext {
                watches: Watches::new(cx.reader.clone(), cx.budget.clone()),
                node: cx.node.clone(),
                token_client: settings.reads_as_node.then(|| cx.reader.clone()),
            },
            size_cap: settings.size_cap,
            adopted: adopted::Contents::new(cx.budget.clone()),
            heavy_permits: Semaphore::new(MAX_HEAVY_JOBS),
            namespace_locks: Locks::default(),
            last_yield: Mutex::new(Instant::now()),
            cx,
        }
    }

    /// Runs one volume's work. The volumes of a namespace run one at a time, so a volume of another
    /// namespace waits for at most one time slice. A large volume runs on a separate thread, so that
    /// no small volume waits for it.
    pub async fn work<T>(&self, namespace: &str, is_heavy: bool, work: impl FnOnce() -> T) -> T {
        // Heavy work has its own lock, so that a namespace's small volumes do not wait for its
        // large ones.
        let _namespace_lock = self
            .namespace_locks
            .take(&format!("{namespace} {is_heavy}"))
            .await;
        if is_heavy {
            let _permit = self.heavy_permits.acquire().await;
            return tokio::task::block_in_place(work);
        }
        let outcome = work();
        if lock(&self.last_yield).elapsed() >= TIME_SLICE {
            // Yield while holding the lock. The namespace's other volumes queue behind this one,
            // and all other ready tasks run first.
            tokio::task::yield_now().await;
            *lock(&self.last_yield) = Instant::now();
        }
        outcome
    }
}
