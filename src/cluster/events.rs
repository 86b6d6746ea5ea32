//! Events, written in the background. Callers send one for each change of state, never for each retry.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::sync::mpsc;

use super::call;
use crate::{api::Problem, support::Backoff};

const QUEUE_LENGTH: usize = 256;
const ATTEMPTS: usize = 5;

#[derive(Clone)]
pub struct Events {
    queue: mpsc::Sender<Event>,
    source: EventSource,
}

impl Events {
    pub fn start(client: Client, component: &str, node: Option<&str>) -> Self {
        let (queue, mut events) = mpsc::channel::<Event>(QUEUE_LENGTH);
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                deliver(&client, &event).await;
            }
        });
        Self {
            queue,
            source: EventSource { component: Some(component.to_owned()), host: node.map(str::to_owned) },
        }
    }

    pub fn normal(&self, object: ObjectReference, what: Problem) {
        tracing::info!(
            namespace = object.namespace,
            name = object.name,
            reason = what.reason,
            "{}",
            what.message
        );
        self.send("Normal", object, what);
    }

    pub fn warning(&self, object: ObjectReference, what: Problem) {
        tracing::warn!(
            namespace = object.namespace,
            name = object.name,
            reason = what.reason,
            "{}",
            what.message
        );
        self.send("Warning", object, what);
    }

    fn send(&self, kind: &str, object: ObjectReference, what: Problem) {
        let now = Some(Time(Timestamp::now()));
        let owner = object.name.as_deref().unwrap_or("flexor");
        // Named here, so that a retry after a lost answer cannot make a second one.
        let name = format!(
            "{}.{:016x}",
            owner[..owner.len().min(200)].trim_end_matches(['-', '.']),
            fastrand::u64(..)
        );
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..Default::default() },
            involved_object: object,
            type_: Some(kind.to_owned()),
            reason: Some(what.reason),
            message: Some(what.message),
            source: Some(self.source.clone()),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Default::default()
        };
        if self.queue.try_send(event).is_err() {
            tracing::warn!("an event was dropped, since too many wait for the API server");
        }
    }
}

async fn deliver(client: &Client, event: &Event) {
    let api = Api::<Event>::namespaced(
        client.clone(),
        event.involved_object.namespace.as_deref().unwrap_or("default"),
    );
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));
    for _ in 0..ATTEMPTS {
        match call(api.create(&PostParams::default(), event)).await {
            Err(error) if error.code().is_none_or(|code| code == 429 || code >= 500) => backoff.wait().await,
            Err(error) => return tracing::debug!(%error, "an event was refused"),
            Ok(_) => return,
        }
    }
}
