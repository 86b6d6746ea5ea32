//! Waits for a change to an object, with a watch, so that no polling interval is in a result.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, WatchEvent, WatchParams},
    runtime::watcher::{self, Event},
};

use crate::harness::api;

/// A watch that has finished its list.
pub struct Changes(BoxStream<'static, watcher::Result<Event<DynamicObject>>>);

impl Changes {
    pub fn of(group: &str, kind: &str) -> Self {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let mut events = watcher::watcher(
            Api::all_with(api::CLIENT.clone(), &kind),
            Default::default(),
        )
        .boxed();
        api::RUNTIME.block_on(async {
            while !matches!(events.try_next().await.unwrap(), Some(Event::InitDone)) {}
        });
        Self(events)
    }

    pub fn of_volumes() -> Self {
        Self::from_now("", "PersistentVolume", WatchParams::default())
    }

    pub fn of_attachment(name: &str) -> Self {
        let named = WatchParams::default().fields(&format!("metadata.name={name}"));
        Self::from_now("storage.k8s.io", "VolumeAttachment", named)
    }

    /// Lists only one object, since all would take long in a large cluster.
    fn from_now(group: &str, kind: &str, parameters: WatchParams) -> Self {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let objects = Api::<DynamicObject>::all_with(api::CLIENT.clone(), &kind);
        let events = api::RUNTIME.block_on(async {
            // This is the version of the API server's cache, which a watch can start from at once.
            let only_one = ListParams::default()
                .fields("metadata.name=none")
                .match_any();
            let version = objects
                .list_metadata(&only_one)
                .await
                .unwrap()
                .metadata
                .resource_version;
            objects.watch(&parameters, &version.unwrap()).await.unwrap()
        });
        let applied = events.filter_map(async |event| match event.unwrap() {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                Some(Ok(Event::Apply(object)))
            }
            WatchEvent::Error(error) => panic!("{error}"),
            _ => None,
        });
        Self(applied.boxed())
    }

    pub fn next_where(&mut self, is_wanted: impl Fn(&DynamicObject) -> bool) -> DynamicObject {
        loop {
            match api::RUNTIME.block_on(self.0.try_next()).unwrap() {
                Some(Event::Apply(object)) if is_wanted(&object) => return object,
                _ => {}
            }
        }
    }
}
