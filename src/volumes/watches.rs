//! Watches the objects that volumes project or take secrets from. Each object has one watch, however many volumes use
//! it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use kube::{Api, Client, ResourceExt};
use tokio::sync::{Notify, Semaphore, watch};

use super::feed::{Cause, Entries, Feed, FeedState, Publisher};
use crate::{
    cluster::informer::{self, Change, Watchable},
    support::{Backoff, Task, lock},
    volumes::budget::{self, Budget, Need, OverBudget},
};

/// A watch keeps the buffer of its largest event, which is up to this many times the object's
/// content.
const BUFFER_FACTOR: u64 = 3;
/// The memory of a watch that finds no object: its task, its stream and its decoder.
const WATCH_MEMORY: u64 = 32 << 10;
const OVER_BUDGET_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

static LIST_PERMITS: Semaphore = Semaphore::const_new(8);

/// The namespace of the object, if it has one, and a text that names it.
type Key = (Option<String>, String);
type Running = BTreeMap<Key, (watch::Receiver<FeedState>, Weak<Task>)>;

pub struct Watches {
    client: Client,
    budget: Budget,
    watches: Arc<Mutex<Running>>,
}

/// Removes a watch from the table when the watch ends, so that the object's content does not stay
/// in memory.
struct RemoveOnDrop(Arc<Mutex<Running>>, Key);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let mut watches = lock(&self.0);
        if watches
            .get(&self.1)
            .is_some_and(|(_, task)| task.strong_count() == 0)
        {
            watches.remove(&self.1);
        }
    }
}

impl Watches {
    pub fn new(client: Client, budget: Budget) -> Self {
        Self {
            client,
            budget,
            watches: Arc::default(),
        }
    }

    /// Joins the existing watch for this namespace and name, or starts one with `watch`. If
    /// `is_adopted` is true, the volume already had its memory before the agent restarted, so it
    /// may use the part of the budget that is reserved for edits.
    pub fn subscribe<F: Future<Output = ()> + Send + 'static>(
        &self,
        namespace: Option<&str>,
        name: String,
        is_adopted: bool,
        watch: impl FnOnce(Client, WatchSink) -> F,
    ) -> Result<Feed, OverBudget> {
        let (mut watches, key) = (lock(&self.watches), (namespace.map(str::to_owned), name));
        if let Some((known, task)) = watches
            .get(&key)
            .and_then(|(known, task)| Some((known.clone(), task.upgrade()?)))
        {
            return Ok(Feed { known, task });
        }
        let budget = namespace.map_or_else(
            || self.budget.clone(),
            |namespace| self.budget.of(namespace),
        );
        let (mut charge, need) = (budget.empty_charge(), Need::at_start(is_adopted));
        charge.try_set(WATCH_MEMORY, need)?;
        let remove_on_drop = RemoveOnDrop(self.watches.clone(), key.clone());
        let feed = Feed::spawn(|publisher| {
            let watch = Box::pin(watch(
                self.client.clone(),
                WatchSink {
                    publisher,
                    budget,
                    need,
                },
            ));
            async move {
                let _held = (remove_on_drop, charge);
                watch.await;
            }
        });
        watches.insert(key, (feed.known.clone(), Arc::downgrade(&feed.task)));
        Ok(feed)
    }
}

/// Receives the content that a watch finds, and holds the budget to charge for it.
pub struct WatchSink {
    pub publisher: Publisher,
    budget: Budget,
    /// How the first content is charged to the budget.
    need: Need,
}

impl WatchSink {
    /// Watches one object. If the budget has no room for the object, this drops the object, stops
    /// the watch, and tries again later.
    pub async fn watch_one<K: Watchable>(
        self,
        api: Api<K>,
        name: String,
        entries: fn(K) -> Entries,
    ) {
        let Self {
            publisher,
            budget,
            need: first_need,
        } = self;
        let mut backoff = Backoff::new(OVER_BUDGET_DELAYS[0], OVER_BUDGET_DELAYS[1]);
        let mut last_size = None;
        loop {
            let (began, over_budget, mut buffer, mut largest) =
                (Instant::now(), Notify::new(), budget.empty_charge(), 0);
            let mut publish = |object: Option<K>| -> Result<(), OverBudget> {
                let version = object
                    .as_ref()
                    .and_then(ResourceExt::resource_version)
                    .unwrap_or_default();
                let metadata = object.as_ref().map_or(0, metadata_size);
                let (mut entries, mut charge) = (object.map(entries), budget.empty_charge());
                let cost = entries
                    .iter()
                    .flat_map(Entries::values)
                    .map(budget::cost)
                    .sum();
                let size = cost + metadata;
                let need = last_size.map_or(first_need, |last| Need::of(last, size));
                largest = largest.max(size);
                buffer.try_set(largest * BUFFER_FACTOR, need)?;
                charge.try_set(cost, need)?;
                for value in entries.iter_mut().flat_map(Entries::values_mut) {
                    *value = charge.attach_to(std::mem::take(value));
                }
                last_size = Some(size);
                publisher.set(entries, version);
                Ok(())
            };
            let watch = informer::run_with_list_permits(
                api.clone(),
                informer::named(&name),
                Some(&LIST_PERMITS),
                |change| {
                    let outcome = match change {
                        Change::Listed(objects) => publish(objects.into_iter().next()),
                        Change::Applied(object) => publish(Some(object)),
                        Change::Deleted(_) => publish(None),
                        Change::Failed(error) => return publisher.fail(error),
                        Change::Resumed => return publisher.resume(),
                    };
                    if let Err(error) = outcome {
                        publisher.fail_with(Cause::Memory(error));
                        over_budget.notify_one();
                    }
                },
            );
            tokio::select! {
                () = watch => {}
                () = over_budget.notified() => {}
            }
            drop(buffer);
            if began.elapsed() > OVER_BUDGET_DELAYS[1] {
                backoff.reset();
            }
            backoff.wait().await;
        }
    }
}

/// Returns the size of the labels and annotations. They pass through the watch's buffer too, and
/// `kubectl apply` puts a copy of the whole object in an annotation.
fn metadata_size(object: &impl ResourceExt) -> u64 {
    object
        .annotations()
        .iter()
        .chain(object.labels())
        .map(|(key, value)| (key.len() + value.len()) as u64)
        .sum()
}
