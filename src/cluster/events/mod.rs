//! Events, written in the background. Callers send one for each change of state, and a repeat only raises a count.

mod ledger;

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::sync::Notify;

use self::ledger::{Ledger, Series};
use super::{ApiError, call};
use crate::{
    api::Problem,
    support::{lock, sleep_until},
};

#[derive(Clone, Default)]
pub struct Events(Arc<Shared>);

#[derive(Default)]
struct Shared {
    ledger: Mutex<Ledger>,
    news: Notify,
}

impl Events {
    pub fn start(client: Client, component: &str, node: Option<&str>) -> Self {
        let source = EventSource { component: Some(component.to_owned()), host: node.map(str::to_owned) };
        let events = Self::default();
        tokio::spawn(events.clone().deliver_all(client, source));
        events
    }

    pub fn normal(&self, object: ObjectReference, what: Problem) {
        let (namespace, name) = (&object.namespace, &object.name);
        tracing::info!(namespace, name, reason = what.reason, "{}", what.message);
        self.send("Normal", object, what);
    }

    pub fn warning(&self, object: ObjectReference, what: Problem) {
        let (namespace, name) = (&object.namespace, &object.name);
        tracing::warn!(namespace, name, reason = what.reason, "{}", what.message);
        self.send("Warning", object, what);
    }

    fn send(&self, kind: &'static str, object: ObjectReference, what: Problem) {
        if !lock(&self.0.ledger).count(kind, object, what, Instant::now()) {
            tracing::warn!("an event was dropped, since too many wait for the API server");
        }
        self.0.news.notify_one();
    }

    async fn deliver_all(self, client: Client, source: EventSource) {
        loop {
            let next = lock(&self.0.ledger).next(Instant::now());
            match next {
                Ok(series) => {
                    let outcome = deliver(&client, &source, &series).await;
                    let is_passing =
                        |error: &ApiError| error.code().is_none_or(|code| code == 429 || code >= 500);
                    let is_settled = !outcome.as_ref().is_err_and(is_passing);
                    outcome.unwrap_or_else(|error| tracing::debug!(%error, "an event was not written"));
                    lock(&self.0.ledger).tried(&series, is_settled, Instant::now());
                }
                Err(moment) => tokio::select! {
                    () = self.0.news.notified() => {}
                    () = sleep_until(moment) => {}
                },
            }
        }
    }
}

/// Safe to repeat after a lost answer, since the name is fixed and the count absolute.
async fn deliver(client: &Client, source: &EventSource, series: &Series) -> Result<(), ApiError> {
    let api =
        Api::<Event>::namespaced(client.clone(), series.object.namespace.as_deref().unwrap_or("default"));
    if series.count > 1 {
        let patch = Patch::Merge(json!({"count": series.count, "lastTimestamp": Time(series.last)}));
        match call(api.patch(&series.name, &PatchParams::default(), &patch)).await {
            // It was never written, or has expired.
            Err(error) if error.code() == Some(404) => {}
            outcome => return outcome.map(drop),
        }
    }
    let event = Event {
        metadata: ObjectMeta { name: Some(series.name.clone()), ..Default::default() },
        involved_object: series.object.clone(),
        type_: Some(series.kind.to_owned()),
        reason: Some(series.what.reason.clone()),
        message: Some(series.what.message.clone()),
        source: Some(source.clone()),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(series.last)),
        count: Some(series.count),
        ..Default::default()
    };
    call(api.create(&PostParams::default(), &event)).await.map(drop)
}
