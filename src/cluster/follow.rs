//! List, then watch, for ever.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::{StreamExt, future::OptionFuture};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use prometheus_client::metrics::gauge::Gauge;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::ApiError;
use crate::support::{Backoff, metrics};

const LIST_DEADLINE: Duration = Duration::from_secs(60);
/// A watch that lasted this long was healthy, so its failure is retried at once.
const HEALTHY_SPAN: Duration = Duration::from_secs(10);

pub enum Change<K> {
    /// The whole set, known for certain. One follows every failure, once the API server answers again.
    Listed(Vec<K>),
    Applied(K),
    Deleted(K),
    /// Says nothing about the objects: an error is never a deletion.
    Failed(ApiError),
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

pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watchable for K {}

pub fn follow<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    on_change: impl FnMut(Change<K>),
) -> impl Future<Output = ()> {
    follow_in_turn(api, config, None, on_change)
}

/// With `turns`, it lists only while it holds one, so that many watches do not all hold an answer at once.
pub async fn follow_in_turn<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    turns: Option<&Semaphore>,
    mut on_change: impl FnMut(Change<K>),
) {
    let resource = api.resource_url().rsplit('/').next().unwrap_or_default();
    let mut counted = Counted::new(resource, "starting");
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(8));
    loop {
        let mut turn = OptionFuture::from(turns.map(Semaphore::acquire)).await;
        let began = std::time::Instant::now();
        let error = until_failure(api.clone(), config.clone(), |change| {
            if matches!(change, Change::Listed(_)) {
                (turn, counted) = (None, Counted::new(resource, "healthy"));
            }
            on_change(change);
        })
        .await;
        drop(turn);
        if began.elapsed() > HEALTHY_SPAN {
            backoff.reset();
        }
        // 410 only says that the watch is too old to resume.
        if error.code() != Some(410) {
            tracing::debug!(%error, url = api.resource_url(), "a watch failed");
            counted = Counted::new(resource, "failing");
            on_change(Change::Failed(error));
        }
        backoff.wait().await;
    }
}

/// One watch in the metric, for as long as it lives.
struct Counted(Gauge);

impl Counted {
    fn new(resource: &str, state: &str) -> Self {
        let labels = vec![("resource", resource.to_owned()), ("state", state.to_owned())];
        let gauge = metrics::WATCHES.get_or_create(&labels).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

async fn until_failure<K: Watchable>(
    api: Api<K>,
    config: watcher::Config,
    mut on_change: impl FnMut(Change<K>),
) -> ApiError {
    let mut events = pin!(watcher::watcher(api, config));
    let mut listing = Some(Vec::new());
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            () = tokio::time::sleep(LIST_DEADLINE), if listing.is_some() => None,
        };
        match event {
            Some(Ok(Event::Init)) => listing = Some(Vec::new()),
            Some(Ok(Event::InitApply(object))) => listing.get_or_insert_default().push(slim(object)),
            Some(Ok(Event::InitDone)) => on_change(Change::Listed(listing.take().unwrap_or_default())),
            Some(Ok(Event::Apply(object))) => on_change(Change::Applied(slim(object))),
            Some(Ok(Event::Delete(object))) => on_change(Change::Deleted(object)),
            Some(Err(watcher::Error::WatchError(status))) => return ApiError::Refused(status),
            Some(Err(
                watcher::Error::InitialListFailed(error)
                | watcher::Error::WatchStartFailed(error)
                | watcher::Error::WatchFailed(error),
            )) => return error.into(),
            Some(Err(error @ watcher::Error::NoResourceVersion)) => {
                return ApiError::Unreachable(error.to_string());
            }
            None => return ApiError::TimedOut,
        }
    }
}

fn slim<K: Resource>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object
}

/// Applies a change to a map by object name. Returns the error of a failure.
pub fn mirror<K: Resource>(
    map: &mut Option<std::collections::BTreeMap<String, K>>,
    change: Change<K>,
) -> Option<ApiError> {
    let name = |object: &K| object.meta().name.clone().unwrap_or_default();
    match (change, map) {
        (Change::Listed(objects), map) => *map = Some(objects.into_iter().map(|o| (name(&o), o)).collect()),
        (Change::Applied(object), Some(map)) => drop(map.insert(name(&object), object)),
        (Change::Deleted(object), Some(map)) => drop(map.remove(&name(&object))),
        (Change::Failed(error), _) => return Some(error),
        (_, None) => {}
    }
    None
}
