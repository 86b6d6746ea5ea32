//! Waits for a change to an object, with a watch, so that no polling interval is in a result.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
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

    pub fn next_where(&mut self, is_wanted: impl Fn(&DynamicObject) -> bool) -> DynamicObject {
        loop {
            match api::RUNTIME.block_on(self.0.try_next()).unwrap() {
                Some(Event::Apply(object)) if is_wanted(&object) => return object,
                _ => {}
            }
        }
    }
}
