//! The namespaces that a shim may admit, which it has to know even while the agent is down.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{Api, Client, ResourceExt, api::PartialObjectMeta};
use tokio::sync::watch;

use crate::{api::Selector, cluster::follow, support::Task};

pub struct Selected {
    pub selector: Selector,
    names: watch::Receiver<Option<BTreeSet<String>>>,
    _watch: Option<Task>,
}

impl Selected {
    /// A selector that Kubernetes cannot read selects nothing.
    pub fn follow(client: Client, selector: Selector) -> Self {
        let (sender, names) = watch::channel(None);
        let standard = serde_json::from_value::<LabelSelector>(serde_json::json!(selector)).ok();
        let config =
            standard.and_then(|standard| Some(follow::all().labels_from(&standard.try_into().ok()?)));
        let (mut known, own) = (None, selector.clone());
        let watch = config.map(|config| {
            Task::spawn(follow::follow(
                Api::<PartialObjectMeta<Namespace>>::all(client),
                config,
                move |change| {
                    follow::mirror(&mut known, change);
                    // Matched again, since a comma in a value would add terms to the query.
                    let matching = |all: &BTreeMap<String, PartialObjectMeta<Namespace>>| {
                        all.iter()
                            .filter(|(_, found)| own.matches(found.labels()))
                            .map(|(name, _)| name.clone())
                            .collect()
                    };
                    sender.send_replace(known.as_ref().map(matching));
                },
            ))
        });
        Self { selector, names, _watch: watch }
    }

    pub async fn changed(&mut self) {
        if self.names.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    /// `None` until they have been listed.
    pub fn names(&self) -> Option<BTreeSet<String>> {
        self.names.borrow().clone()
    }
}
