//! Decides whether a volume can be adopted, and writes its new PersistentVolume. It does no I/O.

use std::{collections::BTreeMap, path::Path};

use flexor_api::{
    DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, FlexDriver, FolderReport, HOME_NODE_ANNOTATION,
    HOSTNAME_LABEL, IGNORE_FS_GROUP, MOUNT_CSI_DRIVER, PROVISIONED_BY_ANNOTATION,
    PROVISIONED_FOR_ANNOTATION, Replacement, Unattached, VOLUME_FINALIZER, Verb, hostname_of,
    owner_of,
};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, Node, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume,
    PersistentVolumeClaim, PersistentVolumeSpec,
};
use kube::ResourceExt;

use crate::storage::{LOCAL_DRIVER, attributes, claim_key, claim_uid, image_folder, local_folder};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it is not Bound, or is being deleted: see kubectl describe pvc")]
    NotBound,
    #[error("its volume is not a hostPath or local volume, nor one of Flexor's")]
    Foreign,
    #[error("the pod {0} has it: stop that workload, and run this again")]
    InUse(String),
    #[error(
        "its volume needs its attach step, since it is neither on one node's own disk nor a ReadWriteMany share"
    )]
    NeedsAttachment,
    #[error(
        "its volume's nodeAffinity does not name one node by its hostname, so it may be on shared storage. For NFS or SMB, \
         write a PersistentVolume of flexor/nfs or flexor/smb"
    )]
    NotOnOneNode,
    #[error(
        "{0} Nodes match its volume's nodeAffinity: give that hostname to the node that has the data, and to no other"
    )]
    Nodes(usize),
    #[error(
        "{LOCAL_DRIVER} is not ready on {0}: install the ready-made drivers, and see kubectl get flexdrivers"
    )]
    NoDriver(String),
    #[error("its volume has {0}, which {LOCAL_DRIVER} does not take over")]
    Unsupported(&'static str),
    #[error(
        "the local static provisioner made its volume, and would offer the folder to another claim: leave it with that"
    )]
    Rediscovered,
    #[error("{0} gave no answer about its folder: see kubectl flexor doctor")]
    Unanswered(String),
    #[error("the folder {0} cannot be a volume, since {1}")]
    Folder(String, String),
    #[error("{0}")]
    Replacement(String),
}

/// The folder of a `hostPath` or `local` volume.
pub fn foreign_folder(volume: &PersistentVolume) -> Option<&str> {
    let spec = volume.spec.as_ref()?;
    (spec.host_path.as_ref().map(|own| &*own.path)).or(spec.local.as_ref().map(|own| &*own.path))
}

pub fn csi_driver(volume: &PersistentVolume) -> Option<&str> {
    Some(&volume.spec.as_ref()?.csi.as_ref()?.driver)
}

pub fn is_provisioned(volume: &PersistentVolume) -> bool {
    volume.annotations().contains_key(PROVISIONED_BY_ANNOTATION)
}

pub fn check_bound(
    claim: &PersistentVolumeClaim,
    volume: &PersistentVolume,
) -> Result<(), Refusal> {
    let phase = volume.status.as_ref().and_then(|own| own.phase.as_deref());
    let is_bound = phase == Some("Bound")
        && claim_uid(volume) == claim.metadata.uid.as_deref()
        && [&claim.metadata, &volume.metadata].map(|own| own.deletion_timestamp.is_none())
            == [true; 2];
    is_bound.then_some(()).ok_or(Refusal::NotBound)
}

/// Some releases of local-path-provisioner named the node itself, and not its label.
fn named_node(spec: &PersistentVolumeSpec) -> Option<&str> {
    let terms = &(spec.node_affinity.as_ref()?.required.as_ref()?).node_selector_terms;
    let [term] = &terms[..] else { return None };
    match term.match_fields.as_deref()? {
        [only] if only.operator == "In" => Some(only.values.as_deref()?.first()?),
        _ => None,
    }
}

/// The node whose disk has the volume.
pub fn home<'a>(volume: &PersistentVolume, nodes: &'a [Node]) -> Result<&'a Node, Refusal> {
    let spec = volume.spec.as_ref().ok_or(Refusal::Foreign)?;
    let hostname = |node: &'a Node| node.labels().get(HOSTNAME_LABEL).map(String::as_str);
    let wanted = match (hostname_of(spec), named_node(spec)) {
        (Some(wanted), _) => wanted,
        (None, Some(name)) => (nodes.iter().find(|own| own.name_any() == name))
            .and_then(hostname)
            .ok_or(Refusal::Nodes(0))?,
        (None, None) => return Err(Refusal::NotOnOneNode),
    };
    match Vec::from_iter(nodes.iter().filter(|own| hostname(own) == Some(wanted)))[..] {
        [only] => Ok(only),
        ref others => Err(Refusal::Nodes(others.len())),
    }
}

/// A folder on a node in which a volume is, or will be.
pub struct Neighbour {
    /// As kubectl names the object.
    pub owner: String,
    pub folder: String,
    /// A provisioner deletes the folder with all that is in it.
    pub is_provisioned: bool,
}

impl Neighbour {
    pub fn of(volume: &PersistentVolume) -> Option<Self> {
        let (options, name) = (attributes(volume), volume.name_any());
        let folder = match options.get(DRIVER_ATTRIBUTE).map(|own| own.trim()) {
            Some(LOCAL_DRIVER) => local_folder(&options, &name),
            Some("flexor/loop") => image_folder(&options),
            _ => foreign_folder(volume)?.to_owned(),
        };
        Some(Self {
            folder,
            owner: format!("pv/{name}"),
            is_provisioned: is_provisioned(volume),
        })
    }
}

/// What a node has said of its volumes' folders.
pub struct Survey {
    pub neighbours: Vec<Neighbour>,
    pub reports: BTreeMap<String, FolderReport>,
}

impl Survey {
    fn holds(&self, outer: &str, inner: &str) -> bool {
        let resolved = |path| Some(&self.reports.get(path)?.resolved).filter(|own| !own.is_empty());
        Path::new(inner).starts_with(outer)
            || (resolved(inner).zip(resolved(outer)))
                .is_some_and(|(inner, outer)| Path::new(inner).starts_with(outer))
    }

    fn fault(
        &self,
        volume: &PersistentVolume,
        folder: &str,
        report: &FolderReport,
    ) -> Option<String> {
        let (own, remedy) = (format!("pv/{}", volume.name_any()), "move one of the two");
        let mut others = self.neighbours.iter().filter(|other| other.owner != own);
        let overlap = others.find_map(|other| match other.owner.as_str() {
            owner if self.holds(folder, &other.folder) => {
                Some(format!("it holds the folder of {owner}: {remedy}"))
            }
            owner if other.is_provisioned && self.holds(&other.folder, folder) => {
                Some(format!("it lies in the folder of {owner}: {remedy}"))
            }
            _ => None,
        });
        let is_stuck =
            report.is_mount_point && is_provisioned(volume) && policy(volume) == "Delete";
        let stuck = "it is a mount point, which no delete can remove: set the volume's reclaim policy to Retain";
        (report.fault.clone().or(overlap)).or(is_stuck.then(|| stuck.to_owned()))
    }
}

fn policy(volume: &PersistentVolume) -> &str {
    let policy =
        (volume.spec.as_ref()).and_then(|own| own.persistent_volume_reclaim_policy.as_deref());
    policy.unwrap_or_default()
}

/// Turns a `hostPath` or `local` volume into one of `flexor/local`.
pub fn take_folder(
    old: &PersistentVolume,
    node: &Node,
    survey: &Survey,
) -> Result<Replacement, Refusal> {
    let (name, folder) = (old.name_any(), foreign_folder(old).ok_or(Refusal::Foreign)?);
    let report =
        (survey.reports.get(folder)).ok_or_else(|| Refusal::Unanswered(node.name_any()))?;
    if let Some(fault) = survey.fault(old, folder, report) {
        return Err(Refusal::Folder(folder.to_owned(), fault));
    }
    let path = Path::new(folder);
    let (parent, last) = (path.parent().zip(path.file_name()))
        .filter(|_| path.is_absolute() && !folder.contains(char::is_control))
        .ok_or(Refusal::Unsupported(
            "a path that is relative or has a control character",
        ))?;
    let mut wanted = Replacement::of(old);
    let spec = wanted.volume.spec.get_or_insert_default();
    let provisioner = old.annotations().get(PROVISIONED_BY_ANNOTATION);
    if provisioner.is_some_and(|name| name.starts_with("local-volume-provisioner")) {
        return Err(Refusal::Rediscovered);
    } else if policy(old) == "Recycle" {
        return Err(Refusal::Unsupported("the reclaim policy Recycle"));
    } else if spec
        .mount_options
        .as_ref()
        .is_some_and(|own| !own.is_empty())
    {
        return Err(Refusal::Unsupported("mountOptions"));
    }
    // The kubelet changes no owner in a hostPath volume, and PostgreSQL refuses a folder that its group can write to.
    let ignores_fs_group = spec.host_path.take().is_some();
    let options = [
        Some((DRIVER_ATTRIBUTE, LOCAL_DRIVER.to_owned())),
        Some(("path", parent.display().to_string())),
        Some(("folder", last.display().to_string())),
        Some(("adopted", name.clone())),
        (!report.disk.is_empty()).then(|| ("disk", report.disk.clone())),
        ignores_fs_group.then(|| (IGNORE_FS_GROUP, "true".to_owned())),
    ];
    let options = (options.into_iter().flatten()).map(|(key, value)| (key.to_owned(), value));
    spec.local = None;
    spec.csi = Some(CSIPersistentVolumeSource {
        driver: MOUNT_CSI_DRIVER.to_owned(),
        volume_handle: name,
        volume_attributes: Some(options.collect()),
        ..Default::default()
    });
    if hostname_of(spec).is_none() {
        let required = spec
            .node_affinity
            .get_or_insert_default()
            .required
            .get_or_insert_default();
        required.node_selector_terms = vec![NodeSelectorTerm {
            match_expressions: Some(vec![NodeSelectorRequirement {
                key: HOSTNAME_LABEL.to_owned(),
                operator: "In".to_owned(),
                values: node
                    .labels()
                    .get(HOSTNAME_LABEL)
                    .map(|own| vec![own.clone()]),
            }]),
            match_fields: None,
        }];
    }
    let new = &mut wanted.volume;
    // After a move the folder has the usual name, since its old one may be taken on that node.
    new.annotations_mut().insert(
        flexor_api::OUTPUTS_ANNOTATION.to_owned(),
        r#"["adopted","disk","folder"]"#.to_owned(),
    );
    new.finalizers_mut().retain(|own| own != VOLUME_FINALIZER);
    // Nothing would have deleted a static volume's data, and nothing may now.
    if let Some((namespace, claim)) = claim_key(old).filter(|_| is_provisioned(old)) {
        let marks = [
            (PROVISIONED_BY_ANNOTATION, FLEX_CSI_DRIVER.to_owned()),
            (PROVISIONED_FOR_ANNOTATION, format!("{namespace}/{claim}")),
            (HOME_NODE_ANNOTATION, node.name_any()),
        ];
        (new.annotations_mut()).extend(marks.map(|(key, value)| (key.to_owned(), value)));
        (new.finalizers_mut())
            .extend((policy(old) == "Delete").then(|| VOLUME_FINALIZER.to_owned()));
    }
    Ok(wanted)
}

/// Gives a volume of `flex.flexor.dev` the CSI driver that has no attach step.
pub fn drop_attach_step(
    old: &PersistentVolume,
    claim: &PersistentVolumeClaim,
    drivers: &[FlexDriver],
) -> Result<Replacement, Refusal> {
    let name = attributes(old).remove(DRIVER_ATTRIBUTE).unwrap_or_default();
    // A driver that has not said what it does may attach.
    let attaches = owner_of(drivers, name.trim()).is_none_or(|driver| {
        let found = driver.status.as_ref().and_then(|own| own.capabilities);
        driver.spec.commands.has(Verb::Attach) || found.is_none_or(|own| own.attach)
    });
    let modes = (claim.spec.as_ref()).and_then(|own| own.access_modes.as_deref());
    let mut wanted = Replacement::of(old);
    let spec = wanted.volume.spec.get_or_insert_default();
    Unattached::of(spec, modes.unwrap_or_default(), attaches).ok_or(Refusal::NeedsAttachment)?;
    spec.csi.get_or_insert_default().driver = MOUNT_CSI_DRIVER.to_owned();
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn volume(name: &str, kind: &str, path: &str, is_provisioned: bool) -> PersistentVolume {
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["one"]}]});
        let annotations =
            is_provisioned.then(|| json!({PROVISIONED_BY_ANNOTATION: "rancher.io/local-path"}));
        from_value(json!({
            "metadata": {"name": name, "uid": "1", "annotations": annotations, "finalizers": ["kubernetes.io/pv-protection"]},
            "spec": {
                kind: {"path": path},
                "claimRef": {"namespace": "shop", "name": "data", "uid": "2"},
                "persistentVolumeReclaimPolicy": "Delete",
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            },
        }))
        .unwrap()
    }

    fn node(name: &str) -> Node {
        from_value(json!({"metadata": {"name": name, "labels": {HOSTNAME_LABEL: "one.example"}}}))
            .unwrap()
    }

    /// Takes the first volume. On the node, /link leads to /disk.
    fn take(volumes: &[PersistentVolume]) -> Result<Value, String> {
        let neighbours = Vec::from_iter(volumes.iter().filter_map(Neighbour::of));
        let report = |own: &Neighbour| {
            let report = FolderReport {
                resolved: own.folder.replace("/link", "/disk"),
                disk: "/disk".to_owned(),
                is_mount_point: own.folder == "/disk",
                fault: None,
            };
            (own.folder.clone(), report)
        };
        let reports = neighbours.iter().map(report).collect();
        let taken = take_folder(
            &volumes[0],
            &node("one"),
            &Survey {
                neighbours,
                reports,
            },
        );
        (taken.map(|own| json!(own.volume))).map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn a_host_path_keeps_its_claim_and_its_policy_and_goes_on_ignoring_fs_group() {
        let new = take(&[volume("a", "hostPath", "/disk/a_shop_data/", true)]).unwrap();
        assert_eq!(
            new["spec"]["csi"]["volumeAttributes"],
            json!({DRIVER_ATTRIBUTE: LOCAL_DRIVER, "path": "/disk", "folder": "a_shop_data", "adopted": "a", "disk": "/disk", IGNORE_FS_GROUP: "true"})
        );
        assert_eq!(new["metadata"]["finalizers"], json!([VOLUME_FINALIZER]));
        assert_eq!(
            new["metadata"]["annotations"][PROVISIONED_BY_ANNOTATION],
            FLEX_CSI_DRIVER
        );
        assert_eq!(new["spec"]["claimRef"]["uid"], "2");
        assert_eq!(
            hostname_of(&from_value(new["spec"].clone()).unwrap()),
            Some("one.example")
        );
    }

    #[test]
    fn a_static_local_volume_keeps_its_fs_group_and_is_never_deleted() {
        let new = take(&[volume("a", "local", "/disk", false)]).unwrap();
        assert!(new["spec"]["csi"]["volumeAttributes"][IGNORE_FS_GROUP].is_null());
        let annotations = new["metadata"]["annotations"].as_object().unwrap();
        assert_eq!(
            Vec::from_iter(annotations.keys()),
            [flexor_api::OUTPUTS_ANNOTATION]
        );
        assert_eq!(new["metadata"]["finalizers"], json!([]));
    }

    #[test]
    fn a_folder_that_overlaps_another_volume_is_refused_also_behind_a_symlink() {
        for (own, other, is_provisioned, cause) in [
            (
                "/disk/a",
                "/disk/a/b",
                false,
                Some("holds the folder of pv/other"),
            ),
            (
                "/disk/a",
                "/link/a",
                false,
                Some("holds the folder of pv/other"),
            ),
            (
                "/link/a/b",
                "/disk/a",
                true,
                Some("lies in the folder of pv/other"),
            ),
            ("/disk", "/other", true, Some("mount point")),
            ("/disk/a", "/", false, None),
            ("/disk/a", "/disk/ab", true, None),
        ] {
            let refusal = take(&[
                volume("own", "hostPath", own, true),
                volume("other", "local", other, is_provisioned),
            ])
            .err();
            assert_eq!(
                refusal.is_some(),
                cause.is_some(),
                "{own} {other}: {refusal:?}"
            );
            assert!(
                refusal
                    .unwrap_or_default()
                    .contains(cause.unwrap_or_default())
            );
        }
    }

    #[test]
    fn a_volume_has_no_home_unless_exactly_one_node_has_its_hostname() {
        let mut old = volume("a", "hostPath", "/a", true);
        assert_eq!(home(&old, &[node("one")]), Ok(&node("one")));
        assert_eq!(
            home(&old, &[node("one"), node("twin")]),
            Err(Refusal::Nodes(2))
        );
        old.spec.as_mut().unwrap().node_affinity = None;
        assert_eq!(home(&old, &[node("one")]), Err(Refusal::NotOnOneNode));
    }
}
