//! A `Store` caches the objects of one kind. It is updated by a watch and by the responses to the
//! controller's own writes.

use std::sync::{Arc, Mutex};

use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    table::{Stored, Table},
    topics::{Change, Kind},
};
use crate::{
    cluster::{
        self, ApiError, call,
        informer::{Event, Watch},
    },
    support::{Task, lock},
};

pub struct Store<K: Clone> {
    pub api: Api<K>,
    table: Arc<Mutex<Table<K>>>,
    /// The responses that have come during the current list, which may be older than they are.
    overtaken: Arc<Mutex<Option<Vec<K>>>>,
    changes: UnboundedSender<Change>,
    _watch: Task,
}

impl<K: Stored> Store<K> {
    pub fn start(
        kind: Kind,
        api: Api<K>,
        config: watcher::Config,
        changes: &UnboundedSender<Change>,
    ) -> Self {
        let table = Arc::new(Mutex::new(Table::new(kind)));
        let (shared, sender, url) = (
            table.clone(),
            changes.clone(),
            api.resource_url().to_owned(),
        );
        let watch = Watch {
            api: api.clone(),
            config,
            list_permits: None,
        };
        let overtaken = Arc::<Mutex<Option<Vec<K>>>>::default();
        let responses = overtaken.clone();
        let (mut listed, mut keys) = (Table::new(kind), vec![]);
        let watch = Task::spawn(watch.run(move |event| {
            let table = &mut *lock(&shared);
            let (was_current, mut change) = (table.is_current, None);
            match event {
                Event::ListBegan => {
                    (table.is_current, listed, keys) = (false, Table::new(kind), vec![]);
                    *lock(&responses) = Some(vec![]);
                }
                Event::Found(object) => keys.extend(listed.add_listed(object, table)),
                Event::ListEnded(version) => {
                    *table = std::mem::replace(&mut listed, Table::new(kind));
                    (table.is_current, table.position) = (true, version.parse().unwrap_or(0));
                    let newer = lock(&responses).take().into_iter().flatten();
                    keys.extend(
                        newer
                            .filter_map(|own| table.written(own))
                            .flat_map(|own| own.keys),
                    );
                }
                Event::Applied(object) => change = table.watched(object, false),
                Event::Deleted(object) => change = table.watched(object, true),
                Event::Failed(error) => {
                    if !K::IS_OPTIONAL || error.code() != Some(404) {
                        tracing::warn!(%error, url, "a watch failed");
                    }
                    table.is_current = false;
                }
                Event::Resumed => table.is_current = true,
            }
            if table.is_current && !was_current {
                change = Some(Change {
                    listed: kind,
                    keys: std::mem::take(&mut keys),
                    ..Change::default()
                });
            }
            // The queue is gone only when the lead is lost.
            let _ = change.map(|change| sender.send(change));
        }));
        Self {
            api,
            table,
            overtaken,
            changes: changes.clone(),
            _watch: watch,
        }
    }

    pub fn table(&self) -> Table<K> {
        lock(&self.table).clone()
    }

    /// Fails unless the API server has this very version of the object. A cache can be stale and not know it, as
    /// after a restore of etcd. Only a read of one object is sure to come from etcd itself.
    pub async fn confirm(&self, cached: &K) -> Result<(), ApiError> {
        let live = call(self.api.get_metadata_opt(&cached.key())).await?;
        let is_same = live.is_some_and(|live| {
            (live.uid(), live.resource_version()) == (cached.uid(), cached.resource_version())
        });
        is_same.then_some(()).ok_or(ApiError::Outdated)
    }

    /// Makes a write, and stores the object that it returns.
    pub async fn write(
        &self,
        request: impl Future<Output = kube::Result<K>>,
    ) -> Result<K, ApiError> {
        call(request)
            .await
            .inspect(|object| self.record(object.clone()))
    }

    pub fn record(&self, written: K) {
        let table = &mut *lock(&self.table);
        match &mut *lock(&self.overtaken) {
            Some(responses) => responses.push(written),
            None => drop(
                table
                    .written(written)
                    .map(|change| self.changes.send(change)),
            ),
        }
    }

    pub async fn merge(&self, name: &str, patch: Value) -> Result<(), ApiError> {
        call(
            self.api
                .patch(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
        .map(|object| self.record(object))
    }

    pub async fn merge_status(&self, name: &str, patch: Value) -> Result<(), ApiError> {
        call(
            self.api
                .patch_status(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
        .map(|object| self.record(object))
    }

    pub async fn replace_status(
        &self,
        name: &str,
        status: &impl Serialize,
    ) -> Result<(), ApiError> {
        cluster::replace_status(&self.api, name, status)
            .await
            .map(|object| self.record(object))
    }

    /// Adds or removes a finalizer, and merges `metadata` in the same write. It fails if the object
    /// has changed.
    pub async fn set_finalizer(
        &self,
        object: &K,
        finalizer: &str,
        is_wanted: bool,
        mut metadata: Value,
    ) -> Result<(), ApiError> {
        metadata["finalizers"] = finalizers_with(object, finalizer, is_wanted);
        metadata["resourceVersion"] = object.meta().resource_version.clone().into();
        self.merge(&object.key(), serde_json::json!({"metadata": metadata}))
            .await
    }
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|own| own == finalizer)
}

/// Returns the object's finalizers, with this one added or removed.
pub fn finalizers_with(object: &impl Resource, finalizer: &str, is_wanted: bool) -> Value {
    let others = object
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|own| *own != finalizer);
    others.chain(is_wanted.then_some(finalizer)).collect()
}
