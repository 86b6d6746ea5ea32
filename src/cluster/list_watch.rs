//! This file lists objects and then watches them. When the API server ends a watch, it resumes from the last
//! resource version that it received. After an error it lists again, because etcd may have been restored meanwhile, and
//! that version would then belong to another history.
//!
//! ARCHITECTURE.md says why kube's watcher is not used.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    ops::Range,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{AsyncBufReadExt, future::OptionFuture};
use kube::{
    Api, Resource,
    api::{ListParams, WatchParams},
    core::{Request, Status},
    runtime::watcher::Config,
};
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{sync::Semaphore, time::timeout};

use super::{ApiError, call};
use crate::{support::Backoff, telemetry::metrics};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server ends a watch after 290 seconds, so a longer silence means that the connection is
/// dead.
const IDLE_TIMEOUT: Duration = Duration::from_secs(320);
/// A watch that lasted this long counts as healthy, so the retry backoff is reset after it.
const MIN_HEALTHY_DURATION: Duration = Duration::from_secs(10);
/// The API server sends all missed events at once. A resumed watch is therefore up to date when no
/// event has arrived for this long.
const CATCH_UP_IDLE_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_CATCH_UP_DURATION: Duration = Duration::from_secs(2);
/// The initial and the maximum delay after an error. Their jitter keeps all the nodes from
/// reconnecting to an API server at the same time.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];
/// The first retry is quick. The node authorizer denies access to a new pod's Secret until it has
/// seen that pod, which takes only a moment.
const FIRST_LIST_RETRY_DELAY: Duration = Duration::from_millis(50);
/// The API server ends a watch by itself within this range of times.
const USUAL_DURATION: Range<Duration> = Duration::from_secs(285)..Duration::from_secs(295);
const GONE: u16 = 410;
const TOO_MANY_REQUESTS: u16 = 429;

pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + 'static {
    /// A cluster may lack the kind. Its watch then fails until the kind comes, and that is no fault.
    const IS_OPTIONAL: bool = false;

    /// Returns a replacement for an object that cannot be decoded. If it returns `None`, the watch
    /// fails instead. In both cases, the object does not count as deleted.
    fn stand_in(_object: serde_json::Value, _error: String) -> Option<Self> {
        None
    }
}

pub enum Event<K> {
    ListBegan,
    /// An object of the list.
    Found(K),
    /// Has the list's version.
    ListEnded(String),
    Applied(K),
    Deleted(K),
    /// The watch failed. This says nothing about the objects, so it must never be treated as a
    /// deletion.
    Failed(ApiError),
    /// The watch works again, and all events since the failure have been delivered.
    Resumed,
}

pub struct Watch<'a, K> {
    pub api: Api<K>,
    pub config: Config,
    /// The watch lists only while it holds one of these permits, so that many watches do not all
    /// hold a list response in memory at once.
    pub list_permits: Option<&'a Semaphore>,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Versions,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Versions {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Line<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Bookmark {
    metadata: Versions,
}

/// The state that a watch keeps between two requests.
#[derive(Default)]
struct Position {
    /// The resource version to resume from. `None` until a list has ended, and whenever a new list
    /// is needed.
    version: Option<String>,
    has_failed: bool,
    /// The last watch did not end in the usual way.
    was_cut: bool,
}

impl<K: Watchable> Watch<'_, K> {
    /// Never returns.
    pub async fn run(mut self, mut on_event: impl FnMut(Event<K>)) {
        let resource = self
            .api
            .resource_url()
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned();
        let mut watch_gauge = WatchGauge::new(&resource, "starting");
        let mut on_event = |event: Event<K>| {
            match event {
                Event::ListEnded(_) | Event::Resumed => {
                    watch_gauge = WatchGauge::new(&resource, "healthy")
                }
                Event::Failed(ref error) if K::IS_OPTIONAL && error.code() == Some(404) => {
                    watch_gauge = WatchGauge::new(&resource, "absent")
                }
                Event::Failed(_) => watch_gauge = WatchGauge::new(&resource, "failing"),
                _ => {}
            }
            on_event(event);
        };
        let (mut backoff, mut has_listed) =
            (Backoff::new(FIRST_LIST_RETRY_DELAY, RETRY_DELAYS[1]), false);
        let mut position = Position::default();
        loop {
            let began = Instant::now();
            let outcome = self.list_and_watch(&mut position, &mut on_event).await;
            let was_healthy = began.elapsed() > MIN_HEALTHY_DURATION
                && !matches!(outcome, Err(ApiError::TimedOut));
            if was_healthy
                || (position.version.is_some() && !std::mem::replace(&mut has_listed, true))
            {
                backoff = Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]);
            }
            position.was_cut = outcome.is_err() || !USUAL_DURATION.contains(&began.elapsed());
            match outcome {
                Ok(()) if was_healthy => continue,
                Ok(()) => {}
                // 410 Gone only means that the version is too old to resume from.
                Err(error) if error.code() == Some(GONE) => position.version = None,
                Err(error) => {
                    tracing::debug!(%error, url = self.api.resource_url(), "a watch failed");
                    position.has_failed = true;
                    // A server that is only busy must not get a list from every node.
                    position
                        .version
                        .take_if(|_| error.code() != Some(TOO_MANY_REQUESTS));
                    on_event(Event::Failed(error));
                }
            }
            backoff.wait().await;
        }
    }

    async fn list_and_watch(
        &mut self,
        position: &mut Position,
        on_event: &mut impl FnMut(Event<K>),
    ) -> Result<(), ApiError> {
        if let Some(version) = position.version.as_deref().filter(|_| position.was_cut)
            && self.is_from_the_future(version).await?
        {
            position.version = None;
        }
        if position.version.is_none() && self.is_streaming() {
            match self.watch(position, on_event).await {
                // This API server cannot send a list as a stream.
                Err(error)
                    if position.version.is_none()
                        && matches!(error.code(), Some(400 | 422 | 500)) =>
                {
                    self.config.initial_list_strategy = Default::default();
                }
                outcome => return outcome,
            }
        }
        if position.version.is_none() {
            let _permit = OptionFuture::from(self.list_permits.map(Semaphore::acquire)).await;
            let version = timeout(LIST_TIMEOUT, self.list(on_event))
                .await
                .map_err(|_| ApiError::TimedOut)??;
            *position = Position {
                version: Some(version.clone()),
                ..Position::default()
            };
            on_event(Event::ListEnded(version));
        }
        self.watch(position, on_event).await
    }

    fn is_streaming(&self) -> bool {
        self.config.initial_list_strategy
            == kube::runtime::watcher::InitialListStrategy::StreamingList
    }

    /// The API server accepts a watch from a version that it has not reached, and then sends nothing.
    async fn is_from_the_future(&self, version: &str) -> Result<bool, ApiError> {
        let request = Request::new(self.api.resource_url())
            .list_metadata(&self.list_parameters().limit(1))
            .map_err(kube::Error::BuildRequest)?;
        let text = call(self.api.clone().into_client().request_text(request)).await?;
        let number = |version: &str| version.parse::<u64>().ok();
        Ok(number(version) > number(&parse::<Page>(&text)?.metadata.resource_version))
    }

    fn list_parameters(&self) -> ListParams {
        let Config {
            label_selector,
            field_selector,
            page_size: limit,
            ..
        } = self.config.clone();
        ListParams {
            label_selector,
            field_selector,
            limit,
            ..Default::default()
        }
    }

    /// Returns the list's version.
    async fn list(&self, on_event: &mut impl FnMut(Event<K>)) -> Result<String, ApiError> {
        let mut parameters = self.list_parameters();
        on_event(Event::ListBegan);
        loop {
            let request = Request::new(self.api.resource_url())
                .list(&parameters)
                .map_err(kube::Error::BuildRequest)?;
            let text = self.api.clone().into_client().request_text(request).await?;
            let Page { metadata, items } = parse(&text)?;
            for item in items.into_iter().flatten() {
                on_event(Event::Found(decode(item)?));
            }
            if metadata.r#continue.is_empty() {
                return Ok(metadata.resource_version);
            }
            parameters.continue_token = Some(metadata.r#continue);
        }
    }

    /// Watches until the API server ends the stream. If there is no version to resume from, the
    /// stream begins with the list.
    async fn watch(
        &self,
        position: &mut Position,
        on_event: &mut impl FnMut(Event<K>),
    ) -> Result<(), ApiError> {
        let Config {
            label_selector,
            field_selector,
            ..
        } = self.config.clone();
        let send_initial_events = position.version.is_none();
        let parameters = WatchParams {
            label_selector,
            field_selector,
            send_initial_events,
            ..Default::default()
        };
        let request = Request::new(self.api.resource_url())
            .watch(&parameters, position.version.as_deref().unwrap_or_default())
            .map_err(kube::Error::BuildRequest)?;
        let client = self.api.clone().into_client();
        let mut lines = pin!(
            timeout(LIST_TIMEOUT, client.request_stream(request))
                .await
                .map_err(|_| ApiError::TimedOut)??
        );
        if send_initial_events {
            on_event(Event::ListBegan);
        }
        let (began, mut line) = (Instant::now(), vec![]);
        loop {
            let is_catching_up = position.has_failed && position.version.is_some();
            let read_timeout = match position.version {
                None => LIST_TIMEOUT,
                Some(_) if is_catching_up => CATCH_UP_IDLE_TIMEOUT,
                Some(_) => IDLE_TIMEOUT,
            };
            // If the read times out, the bytes that it has received stay in `line`.
            let read = timeout(read_timeout, lines.read_until(b'\n', &mut line)).await;
            let is_caught_up = read.is_err() || began.elapsed() > MAX_CATCH_UP_DURATION;
            match read {
                Ok(Ok(_)) if line.is_empty() => return Ok(()),
                Ok(Ok(_)) => {
                    let text =
                        String::from_utf8(std::mem::take(&mut line)).map_err(|_| undecodable())?;
                    handle_line(&text, position, on_event)?;
                    // One object's events must not keep the other watches waiting.
                    tokio::task::yield_now().await;
                }
                Ok(Err(error)) => {
                    return Err(ApiError::Unreachable(crate::support::describe(&error)));
                }
                Err(_) if is_catching_up => {}
                Err(_) => return Err(ApiError::TimedOut),
            }
            if is_catching_up && is_caught_up {
                position.has_failed = false;
                on_event(Event::Resumed);
            }
        }
    }
}

fn handle_line<K: Watchable>(
    text: &str,
    position: &mut Position,
    on_event: &mut impl FnMut(Event<K>),
) -> Result<(), ApiError> {
    let Line { r#type, object } = parse(text)?;
    let is_listing = position.version.is_none();
    match r#type {
        "ERROR" => return Err(ApiError::Refused(Box::new(parse::<Status>(object.get())?))),
        // In a list that is sent as a stream, the first bookmark marks the end.
        "BOOKMARK" => {
            let version = parse::<Bookmark>(object.get())?.metadata.resource_version;
            position.version = Some(version.clone());
            if is_listing {
                position.has_failed = false;
                on_event(Event::ListEnded(version));
            }
        }
        _ if is_listing => on_event(Event::Found(decode(object)?)),
        _ => {
            let object: K = decode(object)?;
            position.version = object.meta().resource_version.clone();
            on_event(if r#type == "DELETED" {
                Event::Deleted(object)
            } else {
                Event::Applied(object)
            });
        }
    }
    Ok(())
}

/// The parser's own error would quote the object, which may be a Secret.
fn undecodable() -> ApiError {
    ApiError::Unreachable("its answer cannot be decoded".to_owned())
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, ApiError> {
    serde_json::from_str(text).map_err(|_| undecodable())
}

fn decode<K: Watchable>(object: &RawValue) -> Result<K, ApiError> {
    let mut decoded = parse::<K>(object.get()).or_else(|failure| {
        let text = without_managed_fields(object)?;
        if let Ok(decoded) = parse(&text) {
            return Ok(decoded);
        }
        let whole: serde_json::Value = parse(&text)?;
        let error = serde_path_to_error::deserialize::<_, K>(&whole)
            .err()
            .map(|error| error.to_string());
        K::stand_in(whole, error.unwrap_or_default()).ok_or(failure)
    })?;
    decoded.meta_mut().managed_fields = None;
    Ok(decoded)
}

/// Removes `managedFields`, which Flexor never reads. A tenant can write a year or a nesting depth
/// there that the API server accepts but Rust's parsers reject.
fn without_managed_fields(object: &RawValue) -> Result<String, ApiError> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let mut fields: Fields = parse(object.get())?;
    let mut metadata: Fields = parse(fields.get("metadata").ok_or_else(undecodable)?.get())?;
    metadata.remove("managedFields");
    let metadata = serde_json::value::to_raw_value(&metadata).map_err(|_| undecodable())?;
    fields.insert("metadata".to_owned(), &metadata);
    serde_json::to_string(&fields).map_err(|_| undecodable())
}

/// Counts one watch in the metric until this value is dropped.
struct WatchGauge(Gauge);

impl WatchGauge {
    fn new(resource: &str, state: &str) -> Self {
        let labels = vec![
            ("resource", resource.to_owned()),
            ("state", state.to_owned()),
        ];
        let gauge = metrics::WATCHES.get_or_create(&labels).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for WatchGauge {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests;
