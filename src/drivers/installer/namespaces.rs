//! Watches the namespaces in which a shim may admit inline volumes. The shim needs this list even
//! while the agent is down.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::Selector;
use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{Api, Client, ResourceExt, api::PartialObjectMeta};
use tokio::sync::watch;

use crate::{cluster::informer, support::Task};

pub struct SelectedNamespaces {
    pub selector: Selector,
    names: watch::Receiver<Option<BTreeSet<String>>>,
    _watch: Option<Task>,
}

impl SelectedNamespaces {
    /// Starts the watch. A selector that is not valid in Kubernetes selects nothing.
    pub fn start(client: Client, selector: Selector) -> Self {
        let (sender, names) = watch::channel(None);
        let standard = serde_json::from_value::<LabelSelector>(serde_json::json!(selector)).ok();
        let config = standard
            .and_then(|standard| Some(informer::all().labels_from(&standard.try_into().ok()?)));
        let (mut known, own) = (None, selector.clone());
        let watch = config.map(|config| {
            Task::spawn(informer::run(
                Api::<PartialObjectMeta<Namespace>>::all(client),
                config,
                move |change| {
                    informer::apply(&mut known, change);
                    // Match the labels again here, because a comma in a selector's value would add
                    // terms to the API query.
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
        Self {
            selector,
            names,
            _watch: watch,
        }
    }

    pub async fn changed(&mut self) {
        if self.names.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }

    /// Returns `None` until the namespaces have been listed.
    pub fn names(&self) -> Option<BTreeSet<String>> {
        self.names.borrow().clone()
    }
}
