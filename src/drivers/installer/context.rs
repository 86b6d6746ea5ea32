//! Defines the context that the installer's workers share, and the progress that they report.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use flexor_api::{DriverName, DriverReport, Problem, TestVolume};
use kube::Client;
use tokio::sync::watch;

use crate::{
    cluster::pod_store::PodStore,
    drivers::{catalogue::Availability, plugin_folder::PluginFolder, store::Store},
    host::exec::runner::Runner,
    state::{
        layout::Layout,
        shim::NodeSettings,
        volume::{DriverUse, Pinned},
    },
};

/// Tells the installer which revisions are in use, so that it never removes a revision that a
/// volume still needs.
pub trait DriverUsers: Send + Sync {
    /// Returns each use of the driver, with the pod's UID for a pod's volume, or with `None` for a
    /// device.
    fn uses_of(&self, driver: &DriverName) -> Vec<(DriverUse, Option<String>)>;
}

/// A FlexDriver's `rollout.testVolume`, and the revision to test with it.
#[derive(Clone)]
pub struct VolumeTest {
    pub driver: DriverName,
    pub pinned: Pinned,
    pub volume: TestVolume,
    pub namespace: String,
}

#[async_trait]
pub trait VolumeTester: Send + Sync {
    /// Mounts and unmounts the volume. The work goes on to its end even if the future is dropped.
    async fn test(&self, test: VolumeTest) -> Result<(), Problem>;
}

pub struct Context {
    pub client: Client,
    /// Reads the node's pods, usually as the node.
    pub reader: Client,
    /// Flexor's own namespace, which holds the ControllerRevisions.
    pub namespace: String,
    pub store: Store,
    pub plugin_folder: PluginFolder,
    pub runner: Arc<Runner>,
    pub layout: Layout,
    pub users: Arc<dyn DriverUsers>,
    pub tester: Arc<dyn VolumeTester>,
    pub pods: PodStore,
    pub node_settings: NodeSettings,
    pub reports: watch::Sender<ProgressByDriver>,
}

/// The progress of each driver that is granted to this node, or that still has files on it.
pub type ProgressByDriver = BTreeMap<DriverName, Progress>;

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// `None` until the worker has a result to report.
    pub report: Option<DriverReport>,
    pub availability: Availability,
}
