//! The cache has a store for each kind that the controller watches. Each plan reads a `Snapshot` of it.

mod packing;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod topics;
mod view;

use std::{cell::RefCell, rc::Rc};

use flexor_api::{
    CAPACITY_LABEL, FLEX_CSI_DRIVER, FlexDriver, FlexNode, FlexTask, FlexUse, REVISION_OWNER_LABEL,
    owner_of,
};
use k8s_openapi::api::{
    core::v1::ConfigMap,
    storage::v1::{CSIDriver, CSIStorageCapacity, StorageClass, VolumeAttachment},
};
use kube::{Api, Client, runtime::watcher::Config};
use tokio::sync::mpsc::UnboundedSender;

pub use self::{
    packing::pack,
    store::{Store, finalizers_with, has_finalizer},
    table::Stored,
    topics::{Change, Kind, Reads, Term, Topic},
    view::Objects,
};
use super::objects::{
    ATTEMPT_LABEL, AgentPod, Attempt, Content, Node, ROOT_POD_NAME, RootPod, SnapshotClass,
    StoredRevision, Volume, VolumeSnapshot, claim::Claim,
};
use crate::cluster::informer::{all, named};

macro_rules! kinds {
    ($($field:ident: $kind:ty = $api:expr, $config:expr;)*) => {
        pub struct Cache {
            $(pub $field: Store<$kind>,)*
        }

        /// A plan that reads a kind whose watch does not work is void, because objects that are missing from a
        /// partial view would look deleted. Other plans go on.
        pub struct Snapshot {
            $(pub $field: Objects<$kind>,)*
            reads: Rc<RefCell<Reads>>,
        }

        impl Cache {
            pub fn start(client: &Client, namespace: &str, changes: &UnboundedSender<Change>) -> Self {
                let mut bits = (0..).map(|number| 1 << number);
                let mut bit = || bits.next().unwrap_or_default();
                Self {
                    $($field: Store::start(bit(), $api(client.clone(), namespace), $config, changes),)*
                }
            }

            pub fn snapshot(&self) -> Snapshot {
                let reads = Rc::default();
                Snapshot {
                    $($field: Objects::new(self.$field.table(), &reads),)*
                    reads,
                }
            }
        }

        #[cfg(test)]
        impl Snapshot {
            /// Takes the objects of each kind, by the name of its field.
            pub fn of(objects: impl Fn(&str) -> Vec<serde_json::Value>) -> Self {
                let reads = Rc::default();
                Self {
                    $($field: Objects::new(tests::table_of(objects(stringify!($field))), &reads),)*
                    reads,
                }
            }
        }
    };
}

kinds! {
    drivers:     FlexDriver       = everywhere,      all();
    flex_nodes:  FlexNode         = everywhere,      all().page_size(100);
    tasks:       FlexTask         = everywhere,      all().page_size(50);
    nodes:       Node             = everywhere,      all().page_size(100);
    agents:      AgentPod         = Api::namespaced, pods_named("flexor-agent");
    root_pods:   RootPod          = Api::namespaced, pods_named(ROOT_POD_NAME);
    config_maps: ConfigMap        = Api::namespaced, all().labels(&format!("!{ATTEMPT_LABEL}"));
    attempts:    Attempt          = Api::namespaced, all().labels(ATTEMPT_LABEL);
    revisions:   StoredRevision   = Api::namespaced, all().labels(REVISION_OWNER_LABEL);
    attachments: VolumeAttachment = everywhere,      all();
    uses:        FlexUse          = everywhere,      all();
    volumes:     Volume           = everywhere,      all();
    claims:      Claim            = everywhere,      all();
    classes:     StorageClass     = everywhere,      all();
    snapshots:   VolumeSnapshot   = everywhere,      all();
    contents:    Content          = everywhere,      all();
    snapshot_classes: SnapshotClass = everywhere,    all();
    csi_drivers: CSIDriver        = everywhere,      named(FLEX_CSI_DRIVER);
    capacities:  CSIStorageCapacity = Api::namespaced, all().labels(CAPACITY_LABEL);
}

fn everywhere<K: kube::Resource<DynamicType = ()>>(client: Client, _namespace: &str) -> Api<K> {
    Api::all(client)
}

fn pods_named(name: &str) -> Config {
    (all().page_size(100)).labels(&format!("app.kubernetes.io/name={name}"))
}

impl Cache {
    pub fn client(&self) -> Client {
        self.nodes.api.clone().into_client()
    }

    pub fn claims_in(&self, namespace: Option<&str>) -> Api<Claim> {
        Api::namespaced(self.client(), namespace.unwrap_or_default())
    }
}

impl Snapshot {
    pub fn is_stale(&self) -> bool {
        self.reads.borrow().is_stale
    }

    /// What `read` reads does not wake the plan. Also returns how many objects it has looked at.
    pub fn untracked<T>(&self, read: impl FnOnce() -> T) -> (T, u32) {
        let before = self.reads.take();
        let found = read();
        let Reads {
            looks,
            kinds,
            is_stale,
            ..
        } = self.reads.replace(before);
        let reads = &mut *self.reads.borrow_mut();
        (reads.kinds, reads.is_stale) = (reads.kinds | kinds, reads.is_stale || is_stale);
        (found, looks)
    }

    pub fn take_reads(&self) -> Reads {
        self.reads.take()
    }

    /// Whether the node is Ready, and has a Ready agent.
    pub fn is_reachable(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(Node::is_ready) && self.agents.any_has(Term::Node(node))
    }

    /// The FlexDriver that serves this `spec.driver`.
    pub fn driver(&self, name: &str) -> Option<&FlexDriver> {
        owner_of(self.drivers.values(), name)
    }
}
