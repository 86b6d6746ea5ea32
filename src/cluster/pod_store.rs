//! This file keeps this node's pods in memory, and updates them from a single watch.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use flexor_api::ClaimUse;
use kube::{Api, Client};
use tokio::sync::watch;

use super::{
    call, informer,
    list_watch::{Event, Watch},
    pod::{Pod, PodId},
    trimming,
};

/// The most memory that one namespace's pods may take in this table. A usual pod takes a few KiB.
const NAMESPACE_MEMORY_LIMIT: usize = 8 << 20;
/// The page size for an API server that cannot stream a list. A whole page is held in memory, and
/// one pod can be 1.5 MiB.
const PAGE_SIZE: u32 = 25;
/// This limit is higher than the number of volumes that a node can attach.
const MAX_CLAIMS_PER_POD: usize = 256;
/// The maximum length of a Kubernetes object's name.
const MAX_NAME_LENGTH: usize = 253;
const READMISSION_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct PodStore(watch::Receiver<PodTable>);

#[derive(Default)]
pub struct PodTable {
    /// Each pod has its own channel, so that a change wakes only that pod's volumes.
    by_uid: HashMap<String, watch::Sender<Arc<Pod>>>,
    /// The claims that each pod uses, by UID. Pods with no claims have no entry.
    claims: HashMap<String, Vec<(String, ClaimUse)>>,
    /// The namespace and the memory use of each pod, by UID.
    sizes: HashMap<String, (String, usize)>,
    /// The pods that did not fit in their namespace's memory limit, by UID.
    refused: HashMap<String, Refused>,
    /// The UIDs that the list in progress has returned so far.
    found: HashSet<String>,
    is_listed: bool,
    failure: Option<String>,
}

#[derive(Clone, PartialEq)]
struct Refused {
    id: PodId,
    version: Option<String>,
    size: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum PodError {
    #[error("cannot read this node's pods: {0}")]
    Unreadable(String),
    #[error("the API server has no pod {}/{} with the UID {} on this node", .0.namespace, .0.name, .0.uid)]
    NotHere(PodId),
}

impl PodStore {
    pub fn start(client: Client, node: &str) -> Self {
        let (sender, receiver) = watch::channel(PodTable::default());
        let config = informer::with_field("spec.nodeName", node)
            .streaming_lists()
            .page_size(PAGE_SIZE);
        tokio::spawn(readmit(client.clone(), sender.clone()));
        let watch = Watch {
            api: Api::<Pod>::all(client),
            config,
            list_permits: None,
        };
        tokio::spawn(
            watch.run(move |event| _ = sender.send_if_modified(|table| table.apply(event))),
        );
        Self(receiver)
    }

    /// Waits for the pod, since the kubelet's watch may be ahead of this one.
    pub async fn wait_for(&self, uid: &str) -> watch::Receiver<Arc<Pod>> {
        let mut table = self.0.clone();
        loop {
            let pod = table
                .borrow_and_update()
                .by_uid
                .get(uid)
                .map(watch::Sender::subscribe);
            if let Some(pod) = pod {
                return pod;
            }
            if table.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub async fn get(
        &self,
        id: &PodId,
        timeout: Duration,
    ) -> Result<watch::Receiver<Arc<Pod>>, PodError> {
        let found = tokio::time::timeout(timeout, self.wait_for(&id.uid))
            .await
            .ok();
        found
            .filter(|pod| pod.borrow().id() == *id)
            .ok_or_else(|| match self.health() {
                Some(Ok(())) => PodError::NotHere(id.clone()),
                Some(Err(error)) => error,
                None => PodError::Unreadable("the API server has not answered yet".to_owned()),
            })
    }

    pub fn id_of(&self, uid: &str) -> Option<PodId> {
        self.0.borrow().by_uid.get(uid).map(|pod| pod.borrow().id())
    }

    /// Returns how the node's pods use a claim, which is given as `namespace/name`. Returns `None`
    /// if no pod uses it.
    pub fn claim_use(&self, claim: &str) -> Option<ClaimUse> {
        let table = self.0.borrow();
        let uses = table
            .claims
            .values()
            .flatten()
            .filter_map(|(name, used)| (name == claim).then_some(*used));
        uses.reduce(|all, one| ClaimUse {
            has_reader: all.has_reader || one.has_reader,
            has_writer: all.has_writer || one.has_writer,
        })
    }

    /// Returns true only if the pod is absent, the node's pods have been listed, and the watch
    /// still works.
    pub fn is_known_deleted(&self, uid: &str) -> bool {
        let table = self.0.borrow();
        table.is_listed && table.failure.is_none() && !table.by_uid.contains_key(uid)
    }

    /// Returns `None` until the first list has succeeded or failed.
    pub fn health(&self) -> Option<Result<(), PodError>> {
        let table = self.0.borrow();
        table
            .failure
            .clone()
            .map(|failure| Err(PodError::Unreadable(failure)))
            .or(table.is_listed.then_some(Ok(())))
    }

    /// Waits until a pod is added, is removed or stops using a claim, or until the watch fails or
    /// recovers.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// Reads refused pods again when their namespace has room. This is needed because a pod that waits
/// for a volume causes no new watch event.
async fn readmit(client: Client, sender: watch::Sender<PodTable>) {
    let mut changes = sender.subscribe();
    loop {
        changes.mark_unchanged();
        let mut next = None;
        sender.send_if_modified(|table| {
            next = table.next_to_readmit();
            false
        });
        if let Some(refused) = next {
            let PodId {
                namespace,
                name,
                uid,
            } = &refused.id;
            if let Ok(mut pod) =
                call(Api::<Pod>::namespaced(client.clone(), namespace).get(name)).await
            {
                pod.metadata.managed_fields = None;
                // Meanwhile, the watch may have delivered a later version of the pod, or its
                // deletion.
                let is_current = |table: &PodTable| table.refused.get(uid) == Some(&refused);
                sender.send_if_modified(|table| {
                    is_current(table) && pod.id() == refused.id && table.insert(pod)
                });
            }
        } else if changes.borrow().refused.is_empty() && changes.changed().await.is_err() {
            return;
        }
        tokio::time::sleep(READMISSION_DELAY).await;
    }
}

impl PodTable {
    /// Returns whether the table changed in any way other than the content of a known pod.
    fn apply(&mut self, event: Event<Pod>) -> bool {
        match event {
            Event::ListBegan => self.found.clear(),
            Event::Found(pod) => {
                self.found.insert(pod.id().uid);
                return self.insert(pod);
            }
            Event::ListEnded(_) => {
                let found = std::mem::take(&mut self.found);
                self.retain(|uid| found.contains(uid));
                (self.is_listed, self.failure) = (true, None);
            }
            Event::Applied(pod) => return self.insert(pod),
            Event::Deleted(pod) => self.retain(|uid| pod.metadata.uid.as_ref() != Some(uid)),
            Event::Failed(error) => self.failure = Some(error.to_string()),
            Event::Resumed => self.failure = None,
        }
        true
    }

    fn retain(&mut self, stays: impl Fn(&String) -> bool) {
        self.by_uid.retain(|uid, _| stays(uid));
        self.claims.retain(|uid, _| stays(uid));
        self.sizes.retain(|uid, _| stays(uid));
        self.refused.retain(|uid, _| stays(uid));
    }

    /// Returns whether `size` more bytes fit in the namespace's limit. If they do not, it first
    /// frees the memory of the namespace's finished pods that no volume uses.
    fn has_room(&mut self, namespace: &str, size: usize) -> bool {
        let used = |table: &Self| -> usize {
            table
                .sizes
                .values()
                .filter(|(own, _)| own == namespace)
                .map(|(_, size)| size)
                .sum()
        };
        if used(self) + size > NAMESPACE_MEMORY_LIMIT {
            for (uid, (_, size)) in self
                .sizes
                .iter_mut()
                .filter(|(_, (own, _))| own == namespace)
            {
                let is_reclaimable = |pod: &&watch::Sender<Arc<Pod>>| {
                    pod.receiver_count() == 0 && has_ended(&pod.borrow())
                };
                if let Some(pod) = self.by_uid.get(uid).filter(is_reclaimable) {
                    pod.send_modify(|pod| *pod = Arc::new(trimming::identity_only(pod)));
                    *size = 0;
                }
            }
        }
        used(self) + size <= NAMESPACE_MEMORY_LIMIT
    }

    fn next_to_readmit(&mut self) -> Option<Refused> {
        let mut refused: Vec<Refused> = self.refused.values().cloned().collect();
        // The order is random, so that a pod that cannot be read does not block the others.
        fastrand::shuffle(&mut refused);
        refused
            .into_iter()
            .find(|pod| self.has_room(&pod.id.namespace, pod.size))
    }

    /// Trims the pod. If it still exceeds its namespace's memory limit, only its identity is kept.
    fn fit(&mut self, pod: Pod) -> Pod {
        let (id, version) = (pod.id(), pod.metadata.resource_version.clone());
        let (PodId { namespace, uid, .. }, mut pod) = (id.clone(), trimming::trimmed(pod));
        self.sizes.remove(&uid);
        self.refused.remove(&uid);
        let mut size = trimming::size(&pod);
        if !self.has_room(&namespace, size) {
            self.refused
                .extend((!has_ended(&pod)).then(|| (uid.clone(), Refused { id, version, size })));
            let refusal = format!(
                "the specs of this namespace's pods with live volumes take more than {} MiB on this node: list \
                 fewer volumes or items",
                NAMESPACE_MEMORY_LIMIT >> 20
            );
            (pod, size) = (
                Pod {
                    refusal: Some(refusal),
                    ..trimming::identity_only(&pod)
                },
                0,
            );
        }
        self.sizes.insert(uid, (namespace, size));
        pod.size = size;
        pod
    }

    fn insert(&mut self, pod: Pod) -> bool {
        let claims = claims_of(&pod);
        let (uid, pod) = (pod.id().uid, Arc::new(self.fit(pod)));
        let have_claims_changed = self.claims.remove(&uid).unwrap_or_default() != claims;
        if !claims.is_empty() {
            self.claims.insert(uid.clone(), claims);
        }
        match self.by_uid.get(&uid) {
            Some(known) => {
                known.send_if_modified(|known| std::mem::replace(known, pod.clone()) != pod);
                have_claims_changed || self.refused.contains_key(&uid)
            }
            None => self.by_uid.insert(uid, watch::Sender::new(pod)).is_none(),
        }
    }
}

/// Returns the claims that a pod uses. A finished pod uses none. A terminating pod's writable
/// claims are left out, because the pod will not ask for those volumes again.
fn claims_of(pod: &Pod) -> Vec<(String, ClaimUse)> {
    let (namespace, is_deleted) = (
        pod.id().namespace,
        pod.metadata.deletion_timestamp.is_some(),
    );
    let uses = pod
        .spec
        .volumes
        .iter()
        .filter(|_| !has_ended(pod))
        .filter_map(|volume| {
            let (name, has_reader) = match &volume.persistent_volume_claim {
                Some(source) => (source.claim_name.clone(), source.read_only == Some(true)),
                None if volume.other.0.as_deref() == Some("ephemeral") => {
                    (format!("{}-{}", pod.id().name, volume.name), false)
                }
                None => return None,
            };
            let claim = (name.len() <= MAX_NAME_LENGTH).then(|| format!("{namespace}/{name}"))?;
            let has_writer = !has_reader;
            Some((
                claim,
                ClaimUse {
                    has_reader,
                    has_writer,
                },
            ))
        });
    uses.filter(|(_, own)| own.has_reader || !is_deleted)
        .take(MAX_CLAIMS_PER_POD)
        .collect()
}

fn has_ended(pod: &Pod) -> bool {
    matches!(&*pod.status.phase, "Succeeded" | "Failed")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(namespace: &str, uid: usize, items: usize) -> Pod {
        let items: Vec<_> = (0..items)
            .map(|n| json!({"key": "k", "path": format!("{n:01000}")}))
            .collect();
        let live = json!({"driver": "projected.flexor.dev", "volumeAttributes": {"sourceVolume": "source"}});
        let volumes = json!([
            {"name": "live", "csi": live},
            {"name": "source", "configMap": {"name": "app", "items": items}},
            {"name": "kube-api-access-x", "configMap": {"name": "app"}},
        ]);
        let metadata = json!({"namespace": namespace, "name": "p", "uid": uid.to_string(), "annotations": {"a": "b"}});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"volumes": volumes}})).unwrap()
    }

    #[test]
    fn large_tenant_fields_are_dropped_from_a_pod_with_no_live_volume() {
        let long = "x".repeat(100_000);
        let spec = json!({
            "securityContext": {"seLinuxOptions": {"level": long}},
            "volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": long}}],
        });
        let mut table = PodTable::default();
        table.apply(Event::Applied(
            serde_json::from_value(json!({"spec": spec})).unwrap(),
        ));
        assert!(table.claims.is_empty() && table.by_uid[""].borrow().size < 10_000);
    }

    #[test]
    fn the_memory_limit_refuses_only_pods_of_the_namespace_that_exceeds_it() {
        let mut table = PodTable::default();
        (0..20).for_each(|uid| _ = table.apply(Event::Applied(pod("greedy", uid, 1000))));
        table.apply(Event::Applied(pod("modest", 20, 1)));
        let kept = |table: &PodTable, uid: usize| table.by_uid[&uid.to_string()].borrow().clone();
        assert_eq!(
            (0..20)
                .filter(|uid| kept(&table, *uid).refusal.is_none())
                .count(),
            4
        );
        assert!(kept(&table, 19).spec.volumes.is_empty());
        let modest = kept(&table, 20);
        assert_eq!(
            (
                &modest.refusal,
                modest.spec.volumes.len(),
                &modest.metadata.annotations
            ),
            (&None, 2, &None)
        );

        assert!(table.next_to_readmit().is_none());
        let mut finished = pod("greedy", 0, 1000);
        finished.status.phase = "Succeeded".into();
        table.apply(Event::Applied(finished));
        assert!(table.next_to_readmit().is_some());
        table.apply(Event::Applied(pod("greedy", 19, 1000)));
        assert_eq!(kept(&table, 19).refusal, None);
    }
}
