//! Implements `kubectl flexor release`.

use flexor_api::{FlexUse, OUT_OF_SERVICE, STOPPED_ANNOTATION, WRITER_NODE_ANNOTATION};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, DryRun, Kind},
    error::Error,
    output::{Printer, line},
    storage::Storage,
};

#[derive(clap::Args)]
pub struct Flags {
    /// The deleted Node, whose machine must be off
    #[arg(long, value_name = "NODE")]
    node: String,
    #[command(flatten)]
    dry_run: DryRun,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let node = flags.node.trim().trim_start_matches("node/");
    if cluster.find::<Node>(None, node).await?.is_some() {
        return Err(Error::Usage(format!(
            "the Node {node} exists. If its machine is off, run kubectl taint node {node} {OUT_OF_SERVICE}=nodeshutdown:NoExecute"
        )));
    }
    let (storage, mut released) = (Storage::read(cluster).await?, vec![]);
    // The attachments come first, because the controller records the writer again from one that is not marked.
    for attachment in storage
        .attachments
        .iter()
        .filter(|own| own.spec.node_name == node)
    {
        annotate(
            cluster,
            attachment,
            json!({STOPPED_ANNOTATION: "released"}),
            flags,
        )
        .await?;
        released.extend(attachment.spec.source.persistent_volume_name.clone());
    }
    for volume in &storage.volumes {
        if volume
            .annotations()
            .get(WRITER_NODE_ANNOTATION)
            .is_some_and(|writer| writer == node)
        {
            annotate(
                cluster,
                volume,
                json!({WRITER_NODE_ANNOTATION: null}),
                flags,
            )
            .await?;
            released.push(volume.name_any());
        }
    }
    let uses = Api::<FlexUse>::all(cluster.client.clone());
    for record in storage.uses.iter().filter(|own| own.spec.node == node) {
        let parameters = DeleteParams {
            dry_run: flags.dry_run.is_set(),
            ..DeleteParams::default()
        };
        let deleted = cluster
            .call(uses.delete_opt(&record.name_any(), &parameters))
            .await;
        deleted.map_err(with_rights)?;
        released.push(record.spec.volume.clone());
    }
    released.sort();
    released.dedup();
    let note = if flags.dry_run.is_set() {
        " (dry run)"
    } else {
        ""
    };
    printer.print(
        &json!({"node": node, "released": released}),
        || match released.is_empty() {
            true => line(&format!("no volume waits for a node named {node}")),
            false => (released.iter()).try_for_each(|name| {
                line(&format!(
                    "persistentvolume/{name} released from {node}{note}"
                ))
            }),
        },
    )
}

fn with_rights(error: Error) -> Error {
    match error {
        Error::Forbidden(cause) => Error::Usage(format!(
            "{cause}. To release a node, you need to patch VolumeAttachments and PersistentVolumes, and to delete FlexUses"
        )),
        other => other,
    }
}

/// Skips an object that has gone, or that names another node by now.
async fn annotate<K: Kind>(
    cluster: &Cluster,
    object: &K,
    annotations: Value,
    flags: &Flags,
) -> Result<(), Error> {
    let parameters = PatchParams {
        dry_run: flags.dry_run.is_set(),
        ..PatchParams::default()
    };
    let (api, name) = (Api::<K>::all(cluster.client.clone()), object.name_any());
    let writer = |own: &K| own.annotations().get(WRITER_NODE_ANNOTATION).cloned();
    let is_same = |now: &K| now.uid() == object.uid() && writer(now) == writer(object);
    let mut current = Some(object.clone());
    while let Some(now) = current.filter(is_same) {
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": now.resource_version(), "annotations": annotations}}),
        );
        current = match cluster.call(api.patch(&name, &parameters, &patch)).await {
            Err(Error::Refused(status)) if matches!(status.code, 404 | 409) => {
                cluster.find(None, &name).await?
            }
            outcome => return outcome.map(drop).map_err(with_rights),
        };
    }
    Ok(())
}
