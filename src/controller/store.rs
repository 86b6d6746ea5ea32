//! A `Store` caches the objects of one kind. It is updated by a watch and by the responses to the
//! controller's own writes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::watcher,
};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    cluster::{
        self, ApiError, call,
        informer::{Event, Watch, Watchable},
    },
    support::{Task, lock},
};

/// Objects by name, or by `namespace/name` for a kind that is watched in every namespace.
pub type Objects<K> = BTreeMap<String, Arc<K>>;

pub trait Stored: Watchable + PartialEq + Sync {
    /// Drops the fields that the controller never reads. Returns whether the object should be
    /// stored.
    fn trim(&mut self) -> bool {
        self.meta_mut().annotations = None;
        true
    }

    fn key(&self) -> String {
        self.meta().name.clone().unwrap_or_default()
    }
}

pub struct Store<K> {
    pub api: Api<K>,
    state: Arc<Mutex<State<K>>>,
    _watch: Task,
}

struct State<K> {
    objects: Objects<K>,
    /// False before the first list, and while the watch fails.
    is_current: bool,
    lists: u64,
}

impl<K: Stored> Store<K> {
    pub fn start(api: Api<K>, config: watcher::Config, changes: &watch::Sender<()>) -> Self {
        let state = Arc::new(Mutex::new(State {
            objects: Objects::new(),
            is_current: false,
            lists: 0,
        }));
        let (shared, changes, url) = (
            state.clone(),
            changes.clone(),
            api.resource_url().to_owned(),
        );
        let watch = Watch {
            api: api.clone(),
            config,
            list_permits: None,
        };
        let mut listed = Objects::new();
        let watch = Task::spawn(watch.run(move |event| {
            let State {
                objects,
                is_current,
                lists,
            } = &mut *lock(&shared);
            let has_changed = match event {
                Event::ListBegan => return listed.clear(),
                // Each object is trimmed as it arrives, and shared with the last list if it has not changed.
                // A large cluster's list would otherwise take several times the memory of the store.
                Event::Found(mut object) => {
                    if object.trim() {
                        let key = object.key();
                        let same = objects.get(&key).filter(|old| ***old == object).cloned();
                        listed.insert(key, same.unwrap_or_else(|| Arc::new(object)));
                    }
                    return;
                }
                Event::ListEnded => {
                    (*objects, *is_current) = (std::mem::take(&mut listed), true);
                    *lists += 1;
                    true
                }
                Event::Applied(object) => put(objects, object),
                Event::Deleted(object) => objects.remove(&object.key()).is_some(),
                // The cache may now be stale, so no decision may be based on it.
                Event::Failed(error) => {
                    tracing::warn!(%error, url, "a watch failed");
                    std::mem::replace(is_current, false)
                }
                Event::Resumed => !std::mem::replace(is_current, true),
            };
            if has_changed {
                changes.send_replace(());
            }
        }));
        Self {
            api,
            state,
            _watch: watch,
        }
    }

    pub fn snapshot(&self) -> Option<Objects<K>> {
        let state = lock(&self.state);
        state.is_current.then(|| state.objects.clone())
    }

    /// How often the objects were listed. Anything may have happened before a list, even a restore of etcd.
    pub fn lists(&self) -> u64 {
        lock(&self.state).lists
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

    /// Stores the object that a write returned, so that the next pass does not repeat the write.
    pub fn record_write(&self, mut object: K) {
        object.meta_mut().managed_fields = None;
        put_written(&mut lock(&self.state).objects, object);
    }

    pub async fn merge(&self, name: &str, patch: Value) -> Result<(), ApiError> {
        call(
            self.api
                .patch(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
        .map(|object| self.record_write(object))
    }

    pub async fn merge_status(&self, name: &str, patch: Value) -> Result<(), ApiError> {
        call(
            self.api
                .patch_status(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
        .map(|object| self.record_write(object))
    }

    pub async fn replace_status(
        &self,
        name: &str,
        status: &impl Serialize,
    ) -> Result<(), ApiError> {
        cluster::replace_status(&self.api, name, status)
            .await
            .map(|object| self.record_write(object))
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

/// The response to a write can come after the watch has seen that object go, and another take its name.
fn put_written<K: Stored>(objects: &mut Objects<K>, object: K) {
    if (objects.get(&object.key())).is_some_and(|cached| cached.uid() == object.uid()) {
        put(objects, object);
    }
}

/// Stores an object. Returns whether the update is one that a reconcile pass could act on.
fn put<K: Stored>(objects: &mut Objects<K>, mut object: K) -> bool {
    let key = object.key();
    let old = objects.get(&key).cloned();
    if old
        .as_ref()
        .is_some_and(|old| !cluster::is_newer(&object, old) && old.meta().uid == object.meta().uid)
    {
        // This is the watch event for one of the controller's own writes. The next step may be
        // waiting for it.
        return true;
    }
    if !object.trim() {
        return objects.remove(&key).is_some();
    }
    let version = std::mem::replace(
        &mut object.meta_mut().resource_version,
        old.as_ref()
            .and_then(|old| old.meta().resource_version.clone()),
    );
    let has_changed = old.as_deref() != Some(&object);
    object.meta_mut().resource_version = version;
    objects.insert(key, Arc::new(object));
    has_changed
}

#[cfg(test)]
mod tests {
    use flexor_api::FlexNode;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_late_response_does_not_replace_a_new_object_of_the_same_name() {
        let node = |uid: &str, version: &str| -> FlexNode {
            from_value(json!({"metadata": {"name": "one", "uid": uid, "resourceVersion": version}, "spec": {}})).unwrap()
        };
        let mut objects = Objects::new();
        put(&mut objects, node("new", "7"));
        put_written(&mut objects, node("old", "5"));
        assert_eq!(*objects["one"], node("new", "7"));
        put_written(&mut objects, node("new", "8"));
        assert_eq!(*objects["one"], node("new", "8"));
    }
}
