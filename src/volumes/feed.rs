//! A feed holds the latest known state of something on the API server. A background task keeps it
//! up to date.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use bytes::Bytes;
use k8s_openapi::ByteString;
use tokio::sync::watch;

use crate::{support::Task, volumes::budget::OverBudget};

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
pub struct FeedState {
    pub content: Content,
    /// Identifies an edit. It has the same value on every node.
    pub version: String,
    /// The newest resourceVersion that has this content, or 0. An edit to the metadata raises it too.
    pub last_seen: u64,
    /// When the content arrived.
    pub received_at: Option<Instant>,
    /// Why the content may be out of date, and since when.
    pub failure: Option<(Cause, Instant)>,
}

#[derive(Clone)]
pub enum Cause {
    Unreadable(String),
    Memory(OverBudget),
}

/// A handle to the latest state. The background task ends when the last clone is dropped.
#[derive(Clone)]
pub struct Feed {
    pub known: watch::Receiver<FeedState>,
    pub task: Arc<Task>,
}

/// How far one source of a volume has followed its Secret or ConfigMap.
pub struct Followed {
    /// `secret/NAME` or `configmap/NAME`.
    pub object: String,
    pub known: watch::Receiver<FeedState>,
    /// The resourceVersion that the files were made from, or 0.
    pub written: AtomicU64,
}

impl Followed {
    /// Returns the object, and its newest resourceVersion whose content the files have.
    pub fn shown_version(&self) -> Option<(String, u64)> {
        let (known, written) = (self.known.borrow(), self.written.load(Ordering::Relaxed));
        let is_current = known.version.parse().is_ok_and(|edit: u64| edit <= written);
        // A higher version is from a history that a restore of etcd has undone.
        (written > 0 && written <= known.last_seen).then(|| {
            (
                self.object.clone(),
                if is_current { known.last_seen } else { written },
            )
        })
    }
}

pub struct Publisher(watch::Sender<FeedState>);

impl Feed {
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        run: impl FnOnce(Publisher) -> F,
    ) -> Self {
        let (sender, known) = watch::channel(FeedState::default());
        Self {
            known,
            task: Arc::new(Task::spawn(run(Publisher(sender)))),
        }
    }
}

impl Publisher {
    /// Publishes the content. Unchanged content, as after an edit to metadata only, does not wake
    /// the subscribers unless it ends a failure.
    pub fn set(&self, entries: Option<Entries>, version: String) {
        let content = entries.map_or(Content::Missing, |entries| {
            Content::Present(Arc::new(entries))
        });
        self.0.send_if_modified(|known| {
            let has_recovered = known.failure.take().is_some();
            let last_seen = std::mem::replace(&mut known.last_seen, version.parse().unwrap_or(0));
            // A restore of etcd takes the version back.
            let is_new = known.content != content || known.last_seen < last_seen;
            if is_new {
                (known.content, known.version, known.received_at) =
                    (content, version, Some(Instant::now()));
            }
            is_new || has_recovered
        });
    }

    /// Marks the content as current again. An out-of-memory failure is not cleared, because that
    /// failure ends the watch.
    pub fn resume(&self) {
        self.0.send_if_modified(|known| {
            known
                .failure
                .take_if(|(cause, _)| matches!(cause, Cause::Unreadable(_)))
                .is_some()
        });
    }

    pub fn fail(&self, cause: impl ToString) {
        self.fail_with(Cause::Unreadable(cause.to_string()));
    }

    pub fn fail_with(&self, cause: Cause) {
        self.0.send_if_modified(|known| {
            let since = known.failure.take().map(|(_, since)| since);
            known.failure = Some((cause, since.unwrap_or_else(Instant::now)));
            since.is_none()
        });
    }
}

pub fn binary_entries(data: Option<BTreeMap<String, ByteString>>) -> Entries {
    data.into_iter()
        .flatten()
        .map(|(key, value)| (key, value.0.into()))
        .collect()
}

pub fn text_entries(data: impl IntoIterator<Item = (String, String)>) -> Entries {
    data.into_iter()
        .map(|(key, value)| (key, value.into()))
        .collect()
}
