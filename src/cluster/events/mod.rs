//! This module writes Kubernetes events in the background. Callers send an event for each change of
//! state, and a repeated event only increases the count of the first.

mod ledger;

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use flexor_api::Problem;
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
use crate::support::{lock, sleep_until};

#[derive(Clone, Default)]
pub struct Events(Arc<Shared>);

#[derive(Default)]
struct Shared {
    ledger: Mutex<Ledger>,
    wakeup: Notify,
}

impl Events {
    pub fn start(client: Client, component: &str, node: Option<&str>) -> Self {
        let source = EventSource {
            component: Some(component.to_owned()),
            host: node.map(str::to_owned),
        };
        let events = Self::default();
        tokio::spawn(events.clone().deliver_all(client, source));
        events
    }

    pub fn normal(&self, object: ObjectReference, problem: Problem) {
        let (namespace, name) = (&object.namespace, &object.name);
        tracing::info!(
            namespace,
            name,
            reason = problem.reason,
            "{}",
            problem.message
        );
        self.send("Normal", object, problem);
    }

    pub fn warning(&self, object: ObjectReference, problem: Problem) {
        let (namespace, name) = (&object.namespace, &object.name);
        tracing::warn!(
            namespace,
            name,
            reason = problem.reason,
            "{}",
            problem.message
        );
        self.send("Warning", object, problem);
    }

    fn send(&self, kind: &'static str, mut object: ObjectReference, problem: Problem) {
        // A PersistentVolume's `claimRef` need not have a kind, and `kubectl describe` finds no event without one.
        if object.kind.is_none() {
            object.kind = Some("PersistentVolumeClaim".to_owned());
            object.api_version = Some("v1".to_owned());
        }
        if !lock(&self.0.ledger).count(kind, object, problem, Instant::now()) {
            tracing::warn!("an event was dropped, since too many wait for the API server");
        }
        self.0.wakeup.notify_one();
    }

    async fn deliver_all(self, client: Client, source: EventSource) {
        loop {
            let next = lock(&self.0.ledger).next(Instant::now());
            match next {
                Ok(series) => {
                    let outcome = deliver(&client, &source, &series).await;
                    let is_transient = |error: &ApiError| {
                        error.code().is_none_or(|code| code == 429 || code >= 500)
                    };
                    let is_final = !outcome.as_ref().is_err_and(is_transient);
                    outcome.unwrap_or_else(
                        |error| tracing::debug!(%error, "an event was not written"),
                    );
                    lock(&self.0.ledger).record_write(&series, is_final, Instant::now());
                }
                Err(moment) => tokio::select! {
                    () = self.0.wakeup.notified() => {}
                    () = sleep_until(moment) => {}
                },
            }
        }
    }
}

/// Creates or updates the event. It is safe to retry after a lost response, because the event's
/// name is fixed and its count is an absolute value.
async fn deliver(client: &Client, source: &EventSource, series: &Series) -> Result<(), ApiError> {
    let api = Api::<Event>::namespaced(
        client.clone(),
        series.object.namespace.as_deref().unwrap_or("default"),
    );
    if series.count > 1 {
        let patch =
            Patch::Merge(json!({"count": series.count, "lastTimestamp": Time(series.last)}));
        match call(api.patch(&series.name, &PatchParams::default(), &patch)).await {
            // The event was never written, or it has expired.
            Err(error) if error.code() == Some(404) => {}
            outcome => return outcome.map(drop),
        }
    }
    let event = Event {
        metadata: ObjectMeta {
            name: Some(series.name.clone()),
            ..Default::default()
        },
        involved_object: series.object.clone(),
        type_: Some(series.kind.to_owned()),
        reason: Some(series.problem.reason.clone()),
        message: Some(series.problem.message.clone()),
        source: Some(source.clone()),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(series.last)),
        count: Some(series.count),
        ..Default::default()
    };
    call(api.create(&PostParams::default(), &event))
        .await
        .map(drop)
}
