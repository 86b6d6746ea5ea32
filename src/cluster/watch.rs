//! One list and the watch that follows it, resumed after each error from the last version that was seen.
//!
//! kube's watcher is not used, for three reasons. It does not say when a resumed watch works again. It fails the
//! whole list for one object that cannot be decoded. And it holds a whole page of a list in memory.

use std::{
    collections::BTreeMap,
    fmt::Debug,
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

use super::ApiError;
use crate::support::{Backoff, metrics};

const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server ends a watch after 290 seconds, so a longer silence means that the connection is dead.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(320);
/// A watch that lasted this long was healthy, so the delays after it start again from the shortest.
const HEALTHY_SPAN: Duration = Duration::from_secs(10);
/// The API server sends the events that were missed at once. A resumed watch is current after this pause in them.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);
/// After an error. With their jitter, they keep a fleet from returning to an API server all at once.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(10)];
/// The node authorizer refuses a new pod's Secret until it has seen that pod, which takes only an instant.
const FIRST_LIST_RETRY: Duration = Duration::from_millis(50);
const GONE: u16 = 410;

pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + 'static {
    /// What takes the place of an object that cannot be decoded. With `None`, the watch fails instead. In
    /// neither case does the object count as deleted.
    fn stand_in(_object: serde_json::Value, _error: String) -> Option<Self> {
        None
    }
}

pub enum Event<K> {
    ListBegan,
    /// An object of the list.
    Found(K),
    ListEnded,
    Applied(K),
    Deleted(K),
    /// Says nothing about the objects: an error is never a deletion.
    Failed(ApiError),
    /// The events since a failure have all been passed on.
    Resumed,
}

pub struct Watch<'a, K> {
    pub api: Api<K>,
    pub config: Config,
    /// It lists only while it holds one of these, so that many watches do not all hold an answer at once.
    pub turns: Option<&'a Semaphore>,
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

/// Where a watch stands between two requests.
#[derive(Default)]
struct Position {
    /// `None` until a list has ended, and when the next step has to be a list again.
    version: Option<String>,
    has_failed: bool,
}

impl<K: Watchable> Watch<'_, K> {
    /// Never returns.
    pub async fn run(mut self, mut on_event: impl FnMut(Event<K>)) {
        let resource = self.api.resource_url().rsplit('/').next().unwrap_or_default().to_owned();
        let mut counted = Counted::new(&resource, "starting");
        let mut on_event = |event: Event<K>| {
            match event {
                Event::ListEnded | Event::Resumed => counted = Counted::new(&resource, "healthy"),
                Event::Failed(_) => counted = Counted::new(&resource, "failing"),
                _ => {}
            }
            on_event(event);
        };
        let (mut backoff, mut has_listed) = (Backoff::new(FIRST_LIST_RETRY, RETRY_DELAYS[1]), false);
        let mut position = Position::default();
        loop {
            let began = Instant::now();
            let outcome = self.list_and_watch(&mut position, &mut on_event).await;
            let was_healthy = began.elapsed() > HEALTHY_SPAN && !matches!(outcome, Err(ApiError::TimedOut));
            if was_healthy || (position.version.is_some() && !std::mem::replace(&mut has_listed, true)) {
                backoff = Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]);
            }
            match outcome {
                Ok(()) if was_healthy => continue,
                Ok(()) => {}
                // It says only that the version is too old to resume from.
                Err(error) if error.code() == Some(GONE) => position.version = None,
                Err(error) => {
                    tracing::debug!(%error, url = self.api.resource_url(), "a watch failed");
                    position.has_failed = true;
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
        if position.version.is_none() && self.is_streaming() {
            match self.watch(position, on_event).await {
                // This API server cannot send a list as a stream.
                Err(error) if position.version.is_none() && matches!(error.code(), Some(400 | 422 | 500)) => {
                    self.config.initial_list_strategy = Default::default();
                }
                outcome => return outcome,
            }
        }
        if position.version.is_none() {
            let _turn = OptionFuture::from(self.turns.map(Semaphore::acquire)).await;
            let version =
                timeout(LIST_TIMEOUT, self.list(on_event)).await.map_err(|_| ApiError::TimedOut)??;
            *position = Position { version: Some(version), has_failed: false };
            on_event(Event::ListEnded);
        }
        self.watch(position, on_event).await
    }

    fn is_streaming(&self) -> bool {
        self.config.initial_list_strategy == kube::runtime::watcher::InitialListStrategy::StreamingList
    }

    /// Returns the list's version.
    async fn list(&self, on_event: &mut impl FnMut(Event<K>)) -> Result<String, ApiError> {
        let Config { label_selector, field_selector, page_size: limit, .. } = self.config.clone();
        let mut parameters = ListParams { label_selector, field_selector, limit, ..Default::default() };
        on_event(Event::ListBegan);
        loop {
            let request =
                Request::new(self.api.resource_url()).list(&parameters).map_err(kube::Error::BuildRequest)?;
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

    /// With no version to start from, the stream begins with the list. Returns when the API server ends it.
    async fn watch(
        &self,
        position: &mut Position,
        on_event: &mut impl FnMut(Event<K>),
    ) -> Result<(), ApiError> {
        let Config { label_selector, field_selector, .. } = self.config.clone();
        let send_initial_events = position.version.is_none();
        let parameters =
            WatchParams { label_selector, field_selector, send_initial_events, ..Default::default() };
        let request = Request::new(self.api.resource_url())
            .watch(&parameters, position.version.as_deref().unwrap_or_default())
            .map_err(kube::Error::BuildRequest)?;
        let client = self.api.clone().into_client();
        let mut lines = pin!(
            timeout(LIST_TIMEOUT, client.request_stream(request)).await.map_err(|_| ApiError::TimedOut)??
        );
        if send_initial_events {
            on_event(Event::ListBegan);
        }
        let (began, mut line) = (Instant::now(), vec![]);
        loop {
            let is_catching_up = position.has_failed && position.version.is_some();
            let longest = match position.version {
                None => LIST_TIMEOUT,
                Some(_) if is_catching_up => CATCH_UP_PAUSE,
                Some(_) => SILENCE_TIMEOUT,
            };
            // What a read that times out has received stays in `line`.
            let read = timeout(longest, lines.read_until(b'\n', &mut line)).await;
            let is_caught_up = read.is_err() || began.elapsed() > LONGEST_CATCH_UP;
            match read {
                Ok(Ok(_)) if line.is_empty() => return Ok(()),
                Ok(Ok(_)) => {
                    let text = String::from_utf8(std::mem::take(&mut line)).map_err(|_| undecodable())?;
                    take_line(&text, position, on_event)?;
                    // One object's events must not keep the other watches waiting.
                    tokio::task::yield_now().await;
                }
                Ok(Err(error)) => return Err(ApiError::Unreachable(crate::support::describe(&error))),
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

fn take_line<K: Watchable>(
    text: &str,
    position: &mut Position,
    on_event: &mut impl FnMut(Event<K>),
) -> Result<(), ApiError> {
    let Line { r#type, object } = parse(text)?;
    let is_listing = position.version.is_none();
    match r#type {
        "ERROR" => {
            let status: Status = parse(object.get())?;
            // An API server that is behind this version, as after a restore of etcd, cannot resume from it.
            if status.code == 504 {
                position.version = None;
            }
            return Err(ApiError::Refused(Box::new(status)));
        }
        // In a list that is sent as a stream, the first bookmark marks the end.
        "BOOKMARK" => {
            position.version = Some(parse::<Bookmark>(object.get())?.metadata.resource_version);
            if is_listing {
                position.has_failed = false;
                on_event(Event::ListEnded);
            }
        }
        _ if is_listing => on_event(Event::Found(decode(object)?)),
        _ => {
            // Resuming would only bring the same object again, and a list may find it corrected.
            let object: K = decode(object).inspect_err(|_| position.version = None)?;
            position.version = object.meta().resource_version.clone();
            on_event(if r#type == "DELETED" { Event::Deleted(object) } else { Event::Applied(object) });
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
        let error = serde_path_to_error::deserialize::<_, K>(&whole).err().map(|error| error.to_string());
        K::stand_in(whole, error.unwrap_or_default()).ok_or(failure)
    })?;
    decoded.meta_mut().managed_fields = None;
    Ok(decoded)
}

/// A tenant can write `managedFields`, with a year or a depth of nesting that the API server takes and Rust's
/// parsers do not. Flexor never reads them.
fn without_managed_fields(object: &RawValue) -> Result<String, ApiError> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let mut fields: Fields = parse(object.get())?;
    let mut metadata: Fields = parse(fields.get("metadata").ok_or_else(undecodable)?.get())?;
    metadata.remove("managedFields");
    let metadata = serde_json::value::to_raw_value(&metadata).map_err(|_| undecodable())?;
    fields.insert("metadata".to_owned(), &metadata);
    serde_json::to_string(&fields).map_err(|_| undecodable())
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

#[cfg(test)]
mod tests;
