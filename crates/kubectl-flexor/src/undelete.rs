//! Implements `kubectl flexor undelete`. Each step can be repeated, so the same command goes on after an interruption.

use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use flexor_api::{Action, FlexTask, KEEP_DELETED, has_expired};
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;

use crate::{
    cluster::{Cluster, DryRun, timeout},
    error::{Error, UndeleteError},
    names::{self, Named},
    output::{Printer, line},
    storage::{Storage, claim_key, claim_uid, deletes_its_storage, is_released},
};

/// Kubernetes looks at a claim again when that changes, and otherwise only every 15 seconds.
const TOUCH_ANNOTATION: &str = "flexor.dev/undeleted-at";
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Flags {
    /// The deleted claim, as pvc/NAME. If several volumes were its own, name one as pv/NAME
    claim: String,
    #[command(flatten)]
    dry_run: DryRun,
    /// How long to wait until the claim is Bound. 0 is for ever
    #[arg(long, default_value = "1m", value_name = "TIME", value_parser = timeout)]
    timeout: Duration,
}

pub async fn run(cluster: &Cluster, printer: &Printer, flags: &Flags) -> Result<(), Error> {
    let outcome = undelete(cluster, flags).await.map_err(|error| match error {
        Error::Forbidden(cause) => Error::Usage(format!(
            "{cause}. To undelete, you need flexor-view, and the rights to patch PersistentVolumes and to create and patch claims"
        )),
        other => other,
    });
    let (claim, volume) = outcome?;
    let note = if flags.dry_run.is_set() {
        " (dry run)"
    } else {
        ""
    };
    let (namespace, name) = (claim.namespace().unwrap_or_default(), claim.name_any());
    printer.print(
        &json!({"namespace": namespace, "name": name, "volume": volume}),
        || {
            line(&format!(
                "persistentvolumeclaim/{name} in {namespace} bound to {volume} again{note}"
            ))
        },
    )
}

async fn undelete(
    cluster: &Cluster,
    flags: &Flags,
) -> Result<(PersistentVolumeClaim, String), Error> {
    let volumes = Storage::read(cluster).await?.volumes;
    let (volume, existing) = choose(cluster, &volumes, &flags.claim).await?;
    let (namespace, _) = claim_key(volume).unwrap_or_default();
    let (claims, dry_run) = (
        Api::namespaced(cluster.client.clone(), namespace),
        flags.dry_run.is_set(),
    );
    let claim = match existing {
        Some(claim) => claim,
        None => {
            let parameters = PostParams {
                dry_run,
                ..PostParams::default()
            };
            cluster
                .call(claims.create(&parameters, &claim_for(volume)?))
                .await?
        }
    };
    if is_released(volume) {
        // The volume's version is the one that was checked, so this fails if its time has ended since.
        let claim_ref = json!({"uid": claim.uid(), "resourceVersion": null});
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": volume.resource_version()}, "spec": {"claimRef": claim_ref}}),
        );
        let (api, parameters) = (
            Api::<PersistentVolume>::all(cluster.client.clone()),
            PatchParams {
                dry_run,
                ..PatchParams::default()
            },
        );
        cluster
            .call(api.patch(&volume.name_any(), &parameters, &patch))
            .await?;
    }
    if !dry_run {
        wait_until_bound(cluster, &claims, &claim.name_any(), flags.timeout).await?;
    }
    Ok((claim, volume.name_any()))
}

/// Returns the volume, and the claim that names it if there is one already.
async fn choose<'a>(
    cluster: &Cluster,
    volumes: &'a [PersistentVolume],
    text: &str,
) -> Result<(&'a PersistentVolume, Option<PersistentVolumeClaim>), Error> {
    let is_meant: &dyn Fn(&PersistentVolume) -> bool = match names::split(text) {
        (Named::Bare | Named::Claim, name) => {
            &move |own| claim_key(own) == Some((&cluster.namespace, name))
        }
        (Named::Volume, name) => &move |own| own.name_any() == name,
        _ => return Err(UndeleteError::Kind(text.to_owned()).into()),
    };
    let nothing = || UndeleteError::NothingKept(text.to_owned());
    let meant = Vec::from_iter(volumes.iter().filter(|own| is_meant(own)));
    let (namespace, name) = meant
        .first()
        .and_then(|own| claim_key(own))
        .ok_or_else(nothing)?;
    let claim = cluster
        .find::<PersistentVolumeClaim>(Some(namespace), name)
        .await?;
    let named = (claim.as_ref()).and_then(|claim| claim.spec.as_ref()?.volume_name.clone());
    let is_named = |volume: &PersistentVolume| Some(volume.name_any()) == named;
    let is_live = |claim: &PersistentVolumeClaim| claim.metadata.deletion_timestamp.is_none();
    let is_undeleted = claim
        .as_ref()
        .is_some_and(|own| own.annotations().contains_key(TOUCH_ANNOTATION));
    let begun = (meant.iter()).find(|own| is_named(own) && (is_undeleted || is_released(own)));
    if let Some(volume) = begun.filter(|_| claim.as_ref().is_some_and(is_live)) {
        if is_released(volume) {
            check_kept(cluster, volume).await?;
        }
        return Ok((volume, claim));
    }
    match Vec::from_iter(meant.into_iter().filter(|own| is_released(own)))[..] {
        [] => Err(nothing().into()),
        [volume] => {
            check_kept(cluster, volume).await?;
            match claim {
                Some(_) => Err(UndeleteError::NameTaken(
                    format!("{namespace}/{name}"),
                    volume.name_any(),
                )
                .into()),
                None => Ok((volume, None)),
            }
        }
        ref several => {
            let names = Vec::from_iter(several.iter().map(|own| format!("pv/{}", own.name_any())));
            Err(UndeleteError::Several(names.join(", ")).into())
        }
    }
}

/// Fails if the volume's `delete` may have begun.
async fn check_kept(cluster: &Cluster, volume: &PersistentVolume) -> Result<(), Error> {
    let (name, claim) = (volume.name_any(), claim_uid(volume).unwrap_or_default());
    let task = format!(
        "{}-{}",
        Action::Delete.name(),
        volume.uid().unwrap_or_default()
    );
    let is_never_kept =
        deletes_its_storage(volume) && !volume.annotations().contains_key(KEEP_DELETED);
    if is_never_kept
        || has_expired(&volume.metadata, claim)
        || cluster.find::<FlexTask>(None, &task).await?.is_some()
    {
        return Err(UndeleteError::TooLate(name).into());
    }
    match volume.metadata.deletion_timestamp {
        Some(_) => Err(UndeleteError::VolumeDeleted(name).into()),
        None => Ok(()),
    }
}

fn claim_for(volume: &PersistentVolume) -> Result<PersistentVolumeClaim, Error> {
    let (spec, (namespace, name)) = (
        volume.spec.clone().unwrap_or_default(),
        claim_key(volume).unwrap_or_default(),
    );
    Ok(serde_json::from_value(json!({
        "metadata": {"namespace": namespace, "name": name, "annotations": {TOUCH_ANNOTATION: ""}},
        "spec": {
            "accessModes": spec.access_modes,
            "resources": {"requests": spec.capacity},
            // With no class at all, the claim would get the default one.
            "storageClassName": spec.storage_class_name.unwrap_or_default(),
            "volumeMode": spec.volume_mode,
            "volumeName": volume.name_any(),
        },
    }))?)
}

async fn wait_until_bound(
    cluster: &Cluster,
    claims: &Api<PersistentVolumeClaim>,
    name: &str,
    limit: Duration,
) -> Result<(), Error> {
    let touch = Patch::Merge(
        json!({"metadata": {"annotations": {TOUCH_ANNOTATION: Timestamp::now().to_string()}}}),
    );
    let (began, mut is_shown) = (Instant::now(), !std::io::stderr().is_terminal());
    loop {
        let status = cluster.call(claims.get(name)).await?.status;
        if status.is_some_and(|status| status.phase.as_deref() == Some("Bound")) {
            return Ok(());
        }
        if began.elapsed() > limit {
            return Err(Error::Timeout(format!(
                "the claim {name} to be Bound: see kubectl describe pvc {name}"
            )));
        }
        if !std::mem::replace(&mut is_shown, true) {
            eprintln!("Waiting for Kubernetes to bind the claim...");
        }
        tokio::time::sleep(PAUSE).await;
        cluster
            .call(claims.patch(name, &PatchParams::default(), &touch))
            .await?;
    }
}
