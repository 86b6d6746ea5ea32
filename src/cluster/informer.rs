//! This file provides a watch that delivers each list as one complete set, and the selectors to
//! start a watch with.

use std::collections::BTreeMap;

use kube::{Api, Resource, runtime::watcher};
use tokio::sync::Semaphore;

use super::ApiError;
pub use super::list_watch::{Event, Watch, Watchable};

pub enum Change<K> {
    /// The complete set of objects, from a successful list.
    Listed(Vec<K>),
    Applied(K),
    Deleted(K),
    /// The watch failed. This says nothing about the objects, so it must never be treated as a
    /// deletion. `Resumed` or `Listed` follows when the API server responds again.
    Failed(ApiError),
    /// The watch works again, and all changes since the failure have been delivered.
    Resumed,
}

pub fn all() -> watcher::Config {
    watcher::Config::default()
}

pub fn named(name: &str) -> watcher::Config {
    with_field("metadata.name", name)
}

/// Selects by one field. The value is escaped, so that a name written by a tenant cannot add terms
/// to the selector.
pub fn with_field(field: &str, value: &str) -> watcher::Config {
    all().fields(&format!(
        "{field}={}",
        value
            .replace('\\', r"\\")
            .replace(',', r"\,")
            .replace('=', r"\=")
    ))
}

pub fn run<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    on_change: impl FnMut(Change<K>),
) -> impl Future<Output = ()> {
    run_with_list_permits(api, config, None, on_change)
}

/// Like `run`, but if `list_permits` is given, the watch lists only while it holds a permit.
pub fn run_with_list_permits<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    list_permits: Option<&Semaphore>,
    mut on_change: impl FnMut(Change<K>),
) -> impl Future<Output = ()> {
    let mut found = vec![];
    Watch {
        api,
        config,
        list_permits,
    }
    .run(move |event| match event {
        Event::ListBegan => found.clear(),
        Event::Found(object) => found.push(object),
        Event::ListEnded(_) => on_change(Change::Listed(std::mem::take(&mut found))),
        Event::Applied(object) => on_change(Change::Applied(object)),
        Event::Deleted(object) => on_change(Change::Deleted(object)),
        Event::Failed(error) => on_change(Change::Failed(error)),
        Event::Resumed => on_change(Change::Resumed),
    })
}

/// Applies a change to a map keyed by object name. Returns the error if the change is `Failed`.
pub fn apply<K: Resource>(
    map: &mut Option<BTreeMap<String, K>>,
    change: Change<K>,
) -> Option<ApiError> {
    let name = |object: &K| object.meta().name.clone().unwrap_or_default();
    match (change, map) {
        (Change::Listed(objects), map) => {
            *map = Some(objects.into_iter().map(|o| (name(&o), o)).collect())
        }
        (Change::Applied(object), Some(map)) => drop(map.insert(name(&object), object)),
        (Change::Deleted(object), Some(map)) => drop(map.remove(&name(&object))),
        (Change::Failed(error), _) => return Some(error),
        (Change::Resumed, _) | (_, None) => {}
    }
    None
}
