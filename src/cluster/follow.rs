//! A watch for those who want each list whole, and the selectors to start one with.

use std::collections::BTreeMap;

use kube::{Api, Resource, runtime::watcher};
use tokio::sync::Semaphore;

pub use super::watch::Watchable;
use super::{
    ApiError,
    watch::{Event, Watch},
};

pub enum Change<K> {
    /// The whole set, known for certain.
    Listed(Vec<K>),
    Applied(K),
    Deleted(K),
    /// Says nothing about the objects: an error is never a deletion. `Resumed` or `Listed` follows, once the
    /// API server answers again.
    Failed(ApiError),
    /// The changes since the failure have all been passed on.
    Resumed,
}

pub fn all() -> watcher::Config {
    watcher::Config::default()
}

pub fn named(name: &str) -> watcher::Config {
    with_field("metadata.name", name)
}

/// The value is escaped: a name that a tenant wrote must not add terms to the selector.
pub fn with_field(field: &str, value: &str) -> watcher::Config {
    all().fields(&format!("{field}={}", value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=")))
}

pub fn follow<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    on_change: impl FnMut(Change<K>),
) -> impl Future<Output = ()> {
    follow_in_turn(api, config, None, on_change)
}

/// With `turns`, it lists only while it holds one of them.
pub fn follow_in_turn<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    turns: Option<&Semaphore>,
    mut on_change: impl FnMut(Change<K>),
) -> impl Future<Output = ()> {
    let mut found = vec![];
    Watch { api, config, turns }.run(move |event| match event {
        Event::ListBegan => found.clear(),
        Event::Found(object) => found.push(object),
        Event::ListEnded => on_change(Change::Listed(std::mem::take(&mut found))),
        Event::Applied(object) => on_change(Change::Applied(object)),
        Event::Deleted(object) => on_change(Change::Deleted(object)),
        Event::Failed(error) => on_change(Change::Failed(error)),
        Event::Resumed => on_change(Change::Resumed),
    })
}

/// Applies a change to a map by object name. Returns the error of a failure.
pub fn mirror<K: Resource>(map: &mut Option<BTreeMap<String, K>>, change: Change<K>) -> Option<ApiError> {
    let name = |object: &K| object.meta().name.clone().unwrap_or_default();
    match (change, map) {
        (Change::Listed(objects), map) => *map = Some(objects.into_iter().map(|o| (name(&o), o)).collect()),
        (Change::Applied(object), Some(map)) => drop(map.insert(name(&object), object)),
        (Change::Deleted(object), Some(map)) => drop(map.remove(&name(&object))),
        (Change::Failed(error), _) => return Some(error),
        (Change::Resumed, _) | (_, None) => {}
    }
    None
}
