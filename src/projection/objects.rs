//! The objects that volumes project: one watch for each, however many volumes use it.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use k8s_openapi::{
    ByteString,
    api::core::v1::{self, ConfigMap, Secret},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta},
};
use serde::Deserialize;
use tokio::sync::{Notify, Semaphore, watch};

use super::{
    feed::{Cause, Entries, Feed, Known, Publisher},
    memory::{self, Budget, Need, OverBudget},
};
use crate::{
    api::Selector,
    cluster::{
        call,
        follow::{self, Change, Watchable},
    },
    support::{Backoff, Task, lock},
};

/// A watch keeps the buffer of its largest event, which is up to this many times the object's content.
const BUFFER_FACTOR: u64 = 3;
/// What a watch takes that finds nothing: its task, its stream and its decoder.
const WATCH_MEMORY: u64 = 32 << 10;
const REFUSAL_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

static LIST_TURNS: Semaphore = Semaphore::const_new(8);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Secret {
        namespace: String,
        name: String,
    },
    ConfigMap {
        namespace: String,
        name: String,
    },
    /// This node, for its allocatable amounts.
    Node,
    TrustBundles(Bundles),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bundles {
    Named(String),
    /// No selector matches nothing.
    Signed(String, Option<Selector>),
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret { name, .. } => write!(f, "the Secret {name:?}"),
            Self::ConfigMap { name, .. } => write!(f, "the ConfigMap {name:?}"),
            Self::Node => write!(f, "this node's Node object"),
            Self::TrustBundles(Bundles::Named(name)) => write!(f, "the ClusterTrustBundle {name:?}"),
            Self::TrustBundles(Bundles::Signed(signer, _)) => {
                write!(f, "a ClusterTrustBundle of the signer {signer:?} that labelSelector matches")
            }
        }
    }
}

type Watches = BTreeMap<Object, (watch::Receiver<Known>, Weak<Task>)>;

pub struct Objects {
    client: Client,
    node: String,
    budget: Budget,
    watches: Arc<Mutex<Watches>>,
}

/// Takes a watch out of the table as it ends, so that the object's content does not stay in memory.
struct Unlist(Arc<Mutex<Watches>>, Object);

impl Drop for Unlist {
    fn drop(&mut self) {
        let mut watches = lock(&self.0);
        if watches.get(&self.1).is_some_and(|(_, task)| task.strong_count() == 0) {
            watches.remove(&self.1);
        }
    }
}

impl Objects {
    pub fn new(client: Client, node: &str, budget: Budget) -> Self {
        Self { client, node: node.to_owned(), budget, watches: Arc::default() }
    }

    /// `need` is that of a new watch, and of the first content that it finds.
    pub fn subscribe(&self, object: &Object, need: Need) -> Result<Feed, OverBudget> {
        let mut watches = lock(&self.watches);
        if let Some((known, task)) =
            watches.get(object).and_then(|(known, task)| Some((known.clone(), task.upgrade()?)))
        {
            return Ok(Feed { known, task });
        }
        let budget = match object {
            Object::Secret { namespace, .. } | Object::ConfigMap { namespace, .. } => {
                self.budget.of(namespace)
            }
            Object::Node | Object::TrustBundles(_) => self.budget.clone(),
        };
        let mut charge = budget.empty_charge();
        charge.try_set(WATCH_MEMORY, need)?;
        let (client, node, unlist) =
            (self.client.clone(), self.node.clone(), Unlist(self.watches.clone(), object.clone()));
        let feed = Feed::spawn(async move |publisher| {
            let (unlist, _charge) = (unlist, charge);
            let outlet = Outlet { publisher, budget, need };
            // Boxed, so that each watch takes the memory of its own kind alone.
            match &unlist.1 {
                Object::Secret { namespace, name } => {
                    Box::pin(follow_one(Api::namespaced(client, namespace), name, outlet, secret_entries))
                        .await
                }
                Object::ConfigMap { namespace, name } => {
                    Box::pin(follow_one(Api::namespaced(client, namespace), name, outlet, config_map_entries))
                        .await
                }
                Object::Node => Box::pin(follow_one(Api::all(client), &node, outlet, allocatable)).await,
                Object::TrustBundles(bundles) => {
                    Box::pin(follow_bundles(client, bundles, outlet.publisher)).await
                }
            }
        });
        watches.insert(object.clone(), (feed.known.clone(), Arc::downgrade(&feed.task)));
        Ok(feed)
    }
}

/// Where a watch puts what it finds.
struct Outlet {
    publisher: Publisher,
    budget: Budget,
    /// For the first content.
    need: Need,
}

/// An object that the budget has no room for is let go, watch and all, and asked for again later.
async fn follow_one<K: Watchable>(api: Api<K>, name: &str, outlet: Outlet, entries: fn(K) -> Entries) {
    let Outlet { publisher, budget, need: first_need } = outlet;
    let mut backoff = Backoff::new(REFUSAL_PAUSES[0], REFUSAL_PAUSES[1]);
    let mut last_size = None;
    loop {
        let (began, refused, mut buffer, mut largest) =
            (Instant::now(), Notify::new(), budget.empty_charge(), 0);
        let mut publish = |object: Option<K>| -> Result<(), OverBudget> {
            let version = object.as_ref().and_then(ResourceExt::resource_version).unwrap_or_default();
            let metadata = object.as_ref().map_or(0, metadata_size);
            let (mut entries, mut charge) = (object.map(entries), budget.empty_charge());
            let cost = entries.iter().flat_map(Entries::values).map(memory::cost).sum();
            let size = cost + metadata;
            let need = last_size.map_or(first_need, |last| Need::of(last, size));
            largest = largest.max(size);
            buffer.try_set(largest * BUFFER_FACTOR, need)?;
            charge.try_set(cost, need)?;
            for value in entries.iter_mut().flat_map(Entries::values_mut) {
                *value = charge.attach_to(std::mem::take(value));
            }
            last_size = Some(size);
            publisher.set(entries, version);
            Ok(())
        };
        let watch = follow::follow_in_turn(api.clone(), follow::named(name), Some(&LIST_TURNS), |change| {
            let outcome = match change {
                Change::Listed(objects) => publish(objects.into_iter().next()),
                Change::Applied(object) => publish(Some(object)),
                Change::Deleted(_) => publish(None),
                Change::Failed(error) => return publisher.fail(error),
                Change::Resumed => return publisher.resume(),
            };
            if let Err(error) = outcome {
                publisher.fail_by(Cause::Memory(error));
                refused.notify_one();
            }
        });
        tokio::select! {
            () = watch => {}
            () = refused.notified() => {}
        }
        drop(buffer);
        if began.elapsed() > REFUSAL_PAUSES[1] {
            backoff.reset();
        }
        backoff.wait().await;
    }
}

/// It passes through the watch's buffer too, and `kubectl apply` puts a copy of the whole object there.
fn metadata_size(object: &impl ResourceExt) -> u64 {
    object
        .annotations()
        .iter()
        .chain(object.labels())
        .map(|(key, value)| (key.len() + value.len()) as u64)
        .sum()
}

fn binary_entries(data: Option<BTreeMap<String, ByteString>>) -> Entries {
    data.into_iter().flatten().map(|(key, value)| (key, value.0.into())).collect()
}

fn text_entries(data: impl IntoIterator<Item = (String, String)>) -> Entries {
    data.into_iter().map(|(key, value)| (key, value.into())).collect()
}

fn secret_entries(secret: Secret) -> Entries {
    binary_entries(secret.data)
}

fn config_map_entries(map: ConfigMap) -> Entries {
    binary_entries(map.binary_data).into_iter().chain(text_entries(map.data.unwrap_or_default())).collect()
}

#[derive(Clone, Debug, Default, Deserialize, kube::Resource)]
#[resource(inherit = v1::Node)]
#[serde(default)]
struct Node {
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    allocatable: BTreeMap<String, String>,
}

impl Watchable for Node {}

fn allocatable(node: Node) -> Entries {
    text_entries(node.status.allocatable)
}

async fn follow_bundles(client: Client, bundles: &Bundles, publisher: Publisher) {
    let (config, selector) = match bundles {
        Bundles::Named(name) => (follow::named(name), Some(Selector::default())),
        Bundles::Signed(signer, selector) => {
            (follow::with_field("spec.signerName", signer), selector.clone())
        }
    };
    let is_selected =
        |bundle: &&DynamicObject| selector.as_ref().is_some_and(|selector| selector.matches(bundle.labels()));
    let api = bundle_api(client, &publisher).await;
    let mut known = None;
    follow::follow(api, config, |change| {
        if let Some(error) = follow::mirror(&mut known, change) {
            return publisher.fail(error);
        }
        let selected = || known.iter().flat_map(BTreeMap::values).filter(is_selected);
        let text = |bundle: &DynamicObject| {
            bundle.data["spec"]["trustBundle"].as_str().unwrap_or_default().to_owned()
        };
        let entries = text_entries(selected().map(|bundle| (bundle.name_any(), text(bundle))));
        let version = selected().filter_map(DynamicObject::resource_version).collect();
        publisher.set(Some(entries).filter(|entries| !entries.is_empty()), version);
    })
    .await;
}

/// The newest version of the resource that the API server has.
async fn bundle_api(client: Client, publisher: &Publisher) -> Api<DynamicObject> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
    loop {
        for (version, is_last) in [("v1", false), ("v1beta1", true)] {
            let kind = GroupVersionKind::gvk("certificates.k8s.io", version, "ClusterTrustBundle");
            let api = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
            match call(api.list_metadata(&ListParams::default().limit(1))).await {
                Ok(_) => return api,
                Err(error) if is_last => publisher.fail(error),
                Err(_) => {}
            }
        }
        backoff.wait().await;
    }
}
