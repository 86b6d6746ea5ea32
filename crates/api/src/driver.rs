//! The FlexDriver resource, which says where a driver comes from and who may use it.

use std::time::Duration;

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Commands, ExtraFile, FlexDriverStatus, Problem, Rollout, Root, Selector, Source, TestVolume,
};

pub const DEFAULT_TIMEOUT_SECONDS: u32 = 90;
/// This finalizer keeps a deleted FlexDriver until the nodes have released the driver.
pub const REMOVAL_FINALIZER: &str = "flexor.dev/removal";

/// The driver, where it comes from, and who may use it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "flexor.dev",
    version = "v1alpha1",
    kind = "FlexDriver",
    derive = "PartialEq",
    status = "FlexDriverStatus",
    category = "flexor",
    doc = "A volume driver that Flexor installs and probes on every selected node.",
    printcolumn = r#"{"name": "Driver", "type": "string", "jsonPath": ".spec.driver"}"#,
    printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.nodes"}"#,
    printcolumn = r#"{"name": "Revision", "type": "string", "jsonPath": ".status.revision"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name": "Volumes", "type": "integer", "jsonPath": ".status.volumes"}"#,
    printcolumn = r#"{"name": "Unhealthy", "type": "integer", "jsonPath": ".status.unhealthyVolumes"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct FlexDriverSpec {
    /// The name that pods and StorageClasses use, such as example/share. It cannot be changed. If two FlexDrivers
    /// have the same driver, the older one serves it.
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = [
        {
            "rule": "self.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?\
                     [A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$')",
            "message": "write vendor/name, such as example/share: a lower-case DNS name, a slash, then up to 63 \
                        letters, digits, '-', '_' or '.' that begin and end with a letter or digit",
        },
        {
            "rule": "!self.matches('(?i)^([^/]*[.])?(kubernetes|k8s)[.]io(/|$)')",
            "message": "kubernetes.io, k8s.io and their subdomains are reserved: write a vendor of your own, \
                        such as example/share",
        },
        {
            "rule": "self == oldSelf",
            "message": "driver cannot be changed: create another FlexDriver for the new name",
        },
    ]))]
    pub driver: String,
    /// Shell text for each verb: probe, mount, unmount, attach, detach, expand, provision, clone, delete, capacity and refresh.
    /// Each runs under sh -eu -c, and succeeds if it exits with 0. A driver needs mount, attach or a source. With a
    /// source, only provision, clone, delete, capacity and refresh are allowed.
    #[serde(default, skip_serializing_if = "Commands::is_empty")]
    pub commands: Commands,
    /// Where a FlexVolume driver's executable comes from. Set exactly one field, or none for a driver that is made
    /// of commands.
    // The API server adds an empty source, so that the rules need not test for one.
    #[serde(default)]
    pub source: Source,
    /// An image that is the read-only / of every call, so that the driver needs nothing on the nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Root>,
    /// A node label, such as kubernetes.io/hostname. A provisioned volume is usable only where that label has the
    /// value that it had on the node that made the volume. Without this field, it is usable on every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 317), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^(([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$')",
        "message": "write the key of one node label, such as kubernetes.io/hostname or topology.kubernetes.io/zone",
    }]))]
    pub topology_key: Option<String>,
    /// Up to 16 more executables to put beside the driver. When Flexor runs the driver, they are first on its PATH.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub files: Vec<ExtraFile>,
    /// Programs that the driver needs on the node or in its root, by name or absolute path. A node that lacks one
    /// does not install the driver, and the status names the program.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 255)), extend("x-kubernetes-validations" = [{
        "rule": "self.all(c, c.matches('^(/[^ ,]+|[^/ ,]+)$'))",
        "message": "write one command in each entry, as a name (jq) or an absolute path (/sbin/mount.cifs)",
    }]))]
    pub requires: Vec<String>,
    /// The nodes that get the driver. By default, every Linux node gets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<Selector>,
    /// How a new revision replaces the old one across the nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
    /// What happens when you delete the FlexDriver. With Delete, Flexor waits until no volume uses the driver, and
    /// then removes it from the nodes. With Retain, it leaves the driver in the kubelet's plugin folder, and does not
    /// wait for native volumes.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Whether a node keeps its startup taint until this driver is ready on it.
    #[serde(default)]
    pub blocks_startup: bool,
    /// How often each node probes the driver again. Three failures in a row make it not ready there. With 0, it is
    /// probed only at install and when the agent starts, which suits a driver whose init has side effects.
    #[serde(default = "default_probe_period_seconds")]
    #[schemars(range(max = 86400))]
    pub probe_period_seconds: u32,
    /// What goes into the kubelet's plugin folder. With Supervised it is a shim, which runs the driver as Flexor does
    /// for CSI volumes, and applies inlineVolumes if that is set. With Direct it is the driver, so the kubelet logs
    /// the secrets of a failed mount, and no detach is checked. With None it is nothing, so the driver works only
    /// through CSI. The default is Supervised for a source, Direct for a preinstalled one, and None for commands,
    /// for which Direct means None too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_plugin: Option<KubeletPlugin>,
    /// What to do if another installer's file is in the plugin folder. With Refuse, Flexor reports it. With Replace,
    /// Flexor backs that file up and replaces it, after the driver has passed its probe.
    #[serde(default)]
    pub existing_file: ExistingFile,
    /// How long each call may run before Flexor kills its processes. This includes the probe. waitforattach gets at
    /// least ten minutes.
    #[serde(default = "default_timeout_seconds")]
    #[schemars(range(min = 1, max = 3600))]
    pub timeout_seconds: u32,
    /// Whether a mount call that reports Success but mounts nothing is a failure. Set false for drivers that
    /// fill the folder or replace it with a symlink.
    #[serde(default = "default_verify_mount")]
    pub verify_mount: bool,
    /// Whether a CSI volume whose FUSE daemon has died is mounted again, on the node and inside running containers.
    /// The default is true for commands. It is false for a source, whose mount may not be safe to run twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heal: Option<bool>,
    /// Whether the storage itself keeps a node from writing once another node takes its volume, as with SCSI
    /// reservations or a cloud's disks. The volumes of a deleted Node then move without kubectl flexor release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub self_fencing: bool,
    /// Whether clone gives the source as at one moment, as a thin pool's snapshot does. Only then is it called while a
    /// pod can write to the source.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub atomic_clone: bool,
    /// Which pods may use the driver as an inline CSI volume. By default none may, because the driver runs as root
    /// with the pod author's options. If this is set and kubeletPlugin is Supervised, it also applies to native
    /// inline volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inline_volumes: Option<InlineVolumes>,
    /// Why some field could not be decoded. That field then has its default.
    #[serde(skip)]
    pub decode_error: Option<String>,
    /// That field is `rollout` alone. The rollout then counts as paused, and the rest of the spec holds.
    #[serde(skip)]
    pub is_only_rollout_invalid: bool,
}

fn default_timeout_seconds() -> u32 {
    DEFAULT_TIMEOUT_SECONDS
}

fn default_probe_period_seconds() -> u32 {
    300
}

fn default_verify_mount() -> bool {
    true
}

/// Returns the FlexDriver that serves a driver name. If several have that `driver`, the oldest one
/// serves it. One that is being deleted ranks last.
pub fn owner_of<'a>(
    drivers: impl IntoIterator<Item = &'a FlexDriver>,
    name: &str,
) -> Option<&'a FlexDriver> {
    // Creation times are in whole seconds. If two are equal, the finalizer marks the FlexDriver
    // that was granted first.
    let rank = |driver: &&'a FlexDriver| {
        let (metadata, is_held) = (
            &driver.metadata,
            driver
                .finalizers()
                .iter()
                .any(|own| own == REMOVAL_FINALIZER),
        );
        (
            metadata.deletion_timestamp.is_some(),
            &metadata.creation_timestamp,
            !is_held,
            &metadata.name,
        )
    };
    drivers
        .into_iter()
        .filter(|driver| driver.spec.driver == name)
        .min_by_key(rank)
}

impl FlexDriverSpec {
    /// The driver's source, then each file's.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        [&self.source]
            .into_iter()
            .chain(self.files.iter().map(|file| &file.source))
    }

    pub fn has_source(&self) -> bool {
        self.source != Source::default()
    }

    /// Returns `kubeletPlugin` or its default. The CRD cannot give that, since it depends on the source.
    pub fn plugin_in_effect(&self) -> KubeletPlugin {
        match self.kubelet_plugin {
            None | Some(KubeletPlugin::Direct) if !self.has_source() => KubeletPlugin::None,
            None if self.source.preinstalled.is_some() => KubeletPlugin::Direct,
            plugin => plugin.unwrap_or(KubeletPlugin::Supervised),
        }
    }

    pub fn test_volume(&self) -> Option<&TestVolume> {
        self.rollout.as_ref()?.test_volume.as_ref()
    }

    /// Whether nodes may install this FlexDriver's earlier revisions.
    pub fn is_usable(&self) -> bool {
        self.decode_error.is_none() || self.is_only_rollout_invalid
    }

    /// Returns the problem to show in the status if the spec cannot be decoded.
    pub fn decode_problem(&self) -> Option<Problem> {
        let message = |error| {
            format!(
                "The spec cannot be decoded, so every node keeps what it has: {error}. Correct that field, or upgrade Flexor"
            )
        };
        self.decode_error
            .as_ref()
            .map(|error| Problem::new("InvalidSpec", message(error)))
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Delete,
    Retain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KubeletPlugin {
    Direct,
    Supervised,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ExistingFile {
    #[default]
    Refuse,
    Replace,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.namespaceSelector)",
    "message": "set inlineVolumes.namespaceSelector; {} selects every namespace",
}]))]
pub struct InlineVolumes {
    /// The namespaces whose pods may use the driver. {} is every namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<Selector>,
    /// The options that pods may set. By default they may set none. ["*"] allows all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed_options: Vec<String>,
}

impl InlineVolumes {
    pub fn allows_option(&self, key: &str) -> bool {
        self.allowed_options
            .iter()
            .any(|allowed| allowed == "*" || allowed == key)
    }
}
