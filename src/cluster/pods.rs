//! This node's pods, from one watch.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{Api, Client};
use tokio::sync::watch;

use super::{
    follow::{self, Change},
    pod::{Pod, PodId},
};
use crate::api::{ClaimUse, LIVE_CSI_DRIVER};

#[derive(Clone)]
pub struct Pods(watch::Receiver<PodTable>);

#[derive(Default)]
pub struct PodTable {
    /// Each pod has a channel of its own, so that a change wakes that pod's volumes alone.
    by_uid: HashMap<String, watch::Sender<Arc<Pod>>>,
    /// By UID, for the pods that have claims.
    claims: HashMap<String, Vec<ClaimUse>>,
    is_listed: bool,
    failure: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum PodError {
    #[error("cannot read this node's pods: {0}")]
    Unreadable(String),
    #[error("the API server has no pod {}/{} with the UID {} on this node", .0.namespace, .0.name, .0.uid)]
    NotHere(PodId),
}

impl Pods {
    pub fn start(client: Client, node: &str) -> Self {
        let (sender, receiver) = watch::channel(PodTable::default());
        let config = follow::with_field("spec.nodeName", node);
        tokio::spawn(follow::follow(Api::<Pod>::all(client), config, move |change| {
            sender.send_if_modified(|table| table.apply(change));
        }));
        Self(receiver)
    }

    /// Waits for the pod, since the kubelet's watch may be ahead of this one.
    pub async fn wait_for(&self, uid: &str) -> watch::Receiver<Arc<Pod>> {
        let mut table = self.0.clone();
        loop {
            let pod = table.borrow_and_update().by_uid.get(uid).map(watch::Sender::subscribe);
            if let Some(pod) = pod {
                return pod;
            }
            if table.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub async fn get(&self, id: &PodId, patience: Duration) -> Result<watch::Receiver<Arc<Pod>>, PodError> {
        let found = tokio::time::timeout(patience, self.wait_for(&id.uid)).await.ok();
        found.filter(|pod| pod.borrow().id() == *id).ok_or_else(|| match self.health() {
            Some(Ok(())) => PodError::NotHere(id.clone()),
            Some(Err(error)) => error,
            None => PodError::Unreadable("the API server has not answered yet".to_owned()),
        })
    }

    pub fn id_of(&self, uid: &str) -> Option<PodId> {
        self.0.borrow().by_uid.get(uid).map(|pod| pod.borrow().id())
    }

    /// How the node's pods use a claim, which is given as `namespace/name`. `None` if no pod does.
    pub fn use_of(&self, claim: &str) -> Option<ClaimUse> {
        let table = self.0.borrow();
        let uses = table.claims.values().flatten().filter(|own| own.claim == claim).cloned();
        uses.reduce(|all, one| ClaimUse {
            has_reader: all.has_reader || one.has_reader,
            has_writer: all.has_writer || one.has_writer,
            ..all
        })
    }

    /// True only when the API server has listed the node's pods, and still answers.
    pub fn is_surely_gone(&self, uid: &str) -> bool {
        let table = self.0.borrow();
        table.is_listed && table.failure.is_none() && !table.by_uid.contains_key(uid)
    }

    /// `None` until the API server has answered or failed for the first time.
    pub fn health(&self) -> Option<Result<(), PodError>> {
        let table = self.0.borrow();
        table
            .failure
            .clone()
            .map(|failure| Err(PodError::Unreadable(failure)))
            .or(table.is_listed.then_some(Ok(())))
    }

    /// Waits until a pod comes, goes or stops using a claim, or the watch fails or recovers.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

impl PodTable {
    /// Returns whether anything but the content of a known pod changed.
    fn apply(&mut self, change: Change<Pod>) -> bool {
        match change {
            Change::Listed(pods) => {
                self.by_uid.retain(|uid, _| pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(uid)));
                self.claims.clear();
                pods.into_iter().for_each(|pod| _ = self.insert(pod));
                (self.is_listed, self.failure) = (true, None);
            }
            Change::Applied(pod) => return self.insert(pod),
            Change::Deleted(pod) => {
                self.by_uid.remove(&pod.id().uid);
                self.claims.remove(&pod.id().uid);
            }
            Change::Failed(error) => self.failure = Some(error.to_string()),
        }
        true
    }

    fn insert(&mut self, pod: Pod) -> bool {
        let claims = claims_of(&pod);
        let (uid, pod) = (pod.id().uid, Arc::new(essentials(pod)));
        let have_claims_changed = self.claims.remove(&uid).unwrap_or_default() != claims;
        if !claims.is_empty() {
            self.claims.insert(uid.clone(), claims);
        }
        match self.by_uid.get(&uid) {
            Some(known) => {
                known.send_if_modified(|known| std::mem::replace(known, pod.clone()) != pod);
                have_claims_changed
            }
            None => self.by_uid.insert(uid, watch::Sender::new(pod)).is_none(),
        }
    }
}

/// A pod that has ended uses no claim. A writer that is being deleted will not ask for its volume any more.
fn claims_of(pod: &Pod) -> Vec<ClaimUse> {
    let (namespace, is_deleted) = (pod.id().namespace, pod.metadata.deletion_timestamp.is_some());
    let has_ended = matches!(&*pod.status.phase, "Succeeded" | "Failed");
    let uses = pod.spec.volumes.iter().filter(|_| !has_ended).filter_map(|volume| {
        let (name, has_reader) = match &volume.persistent_volume_claim {
            Some(source) => (source.claim_name.clone(), source.read_only == Some(true)),
            None if volume.other.contains_key("ephemeral") => {
                (format!("{}-{}", pod.id().name, volume.name), false)
            }
            None => return None,
        };
        Some(ClaimUse { claim: format!("{namespace}/{name}"), has_reader, has_writer: !has_reader })
    });
    uses.filter(|own| own.has_reader || !is_deleted).collect()
}

fn essentials(mut pod: Pod) -> Pod {
    pod.metadata.resource_version = None;
    if pod
        .spec
        .volumes
        .iter()
        .any(|volume| volume.csi.as_ref().is_some_and(|csi| csi.driver == LIVE_CSI_DRIVER))
    {
        return pod;
    }
    let mut bare = Pod::default();
    (bare.metadata.namespace, bare.metadata.name, bare.metadata.uid) =
        (pod.metadata.namespace, pod.metadata.name, pod.metadata.uid);
    bare.spec.security_context = pod.spec.security_context;
    bare
}
