//! The latest that is known of something on the API server, kept current by a task.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use bytes::Bytes;
use tokio::sync::watch;

use super::memory::OverBudget;
use crate::support::Task;

/// An object's keys, a node's allocatable amounts, trust bundles by name, or a token.
pub type Entries = BTreeMap<String, Bytes>;

#[derive(Clone, Default, PartialEq)]
pub enum Content {
    #[default]
    Unknown,
    Missing,
    Present(Arc<Entries>),
}

#[derive(Clone, Default)]
pub struct Known {
    pub content: Content,
    /// The same on every node for one edit.
    pub version: String,
    /// When the content arrived.
    pub heard: Option<Instant>,
    /// Why the content may be out of date, and since when.
    pub failure: Option<(Cause, Instant)>,
}

#[derive(Clone)]
pub enum Cause {
    Unreadable(String),
    Memory(OverBudget),
}

/// The task ends when the last clone is dropped.
#[derive(Clone)]
pub struct Feed {
    pub known: watch::Receiver<Known>,
    pub task: Arc<Task>,
}

pub struct Publisher(watch::Sender<Known>);

impl Feed {
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(run: impl FnOnce(Publisher) -> F) -> Self {
        let (sender, known) = watch::channel(Known::default());
        Self { known, task: Arc::new(Task::spawn(run(Publisher(sender)))) }
    }
}

impl Publisher {
    /// Wakes nobody when the content is as it was, as after an edit to metadata.
    pub fn set(&self, entries: Option<Entries>, version: String) {
        let content = entries.map_or(Content::Missing, |entries| Content::Present(Arc::new(entries)));
        self.0.send_if_modified(|known| {
            let has_recovered = known.failure.take().is_some();
            let is_new = known.content != content;
            if is_new {
                (known.content, known.version, known.heard) = (content, version, Some(Instant::now()));
            }
            is_new || has_recovered
        });
    }

    /// The content is current again. A refusal for lack of memory stands, since it ends the watch.
    pub fn resume(&self) {
        self.0.send_if_modified(|known| {
            known.failure.take_if(|(cause, _)| matches!(cause, Cause::Unreadable(_))).is_some()
        });
    }

    pub fn fail(&self, cause: impl ToString) {
        self.fail_by(Cause::Unreadable(cause.to_string()));
    }

    pub fn fail_by(&self, cause: Cause) {
        self.0.send_if_modified(|known| {
            let since = known.failure.take().map(|(_, since)| since);
            known.failure = Some((cause, since.unwrap_or_else(Instant::now)));
            since.is_none()
        });
    }
}
