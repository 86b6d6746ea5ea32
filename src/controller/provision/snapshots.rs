//! This job makes a snapshot, as a volume that no claim owns. Its key is the VolumeSnapshot's UID. It does no I/O.
//!
//! ```text
//! source ──▶ snapshot                                    in the source's class
//! source ──▶ temporary snapshot ──▶ archive              in another class
//! ```

use std::collections::BTreeMap;

use flexor_api::{
    Cut, DRIVER_ATTRIBUTE, FLEX_CSI_DRIVER, KEEP_DELETED, MAX_PAUSE, Problem,
    SNAPSHOT_STORAGE_CLASS, SecretName, pause_seconds,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    attempts,
    claims::{Beginning, choose_node, volume_name},
    request::{Refusal, Request},
    source::Source,
    step::{Planner, Step},
};
use crate::controller::{
    cache::{Snapshot, Term},
    contents::{self, is_given_up},
    objects::{
        Attempt, BEING_CREATED, Content, Reading, SECRET_NAME_ANNOTATION,
        SECRET_NAMESPACE_ANNOTATION, SNAPSHOT_KIND, SNAPSHOT_PREFIX, StoredSnapshot, Volume,
        claim::Claim,
    },
    tasks::Subject,
};

const FAILED: &str = "SnapshotCreationFailed";
/// An archive's volume also needs room for headers, and perhaps for a filesystem of its own.
const ARCHIVE_MARGIN: (i64, i64) = (8, 16 << 20);

pub fn content_of<'a>(uid: &str, snapshot: &'a Snapshot) -> Option<&'a Content> {
    snapshot.contents.with(Term::ClaimUid(uid)).next()
}

pub fn plan(planner: &mut Planner, uid: &str) {
    let snapshot = planner.snapshot;
    let [main, temporary] = [Attempt::name_for(uid), Attempt::temporary_name_for(uid)]
        .map(|own| snapshot.attempts.get(&own));
    let content = content_of(uid, snapshot);
    let open = content.filter(|own| !own.status.ready_to_use && !is_given_up(own, snapshot));
    if open.is_some() {
        planner.retry(uid).was_tried |= main.or(temporary).is_some();
        planner.retry(&format!("archive/{uid}")).was_tried |= main.is_some();
    }
    for attempt in [main, temporary]
        .into_iter()
        .flatten()
        .filter(|own| own.is_readable())
    {
        let is_published = content.is_some_and(|own| {
            own.status.ready_to_use && own.storage() == Some(attempt.volume.name())
        });
        let is_idle = attempt.made.is_some() && attempt.failure.is_none();
        let is_needed = main.is_some_and(|own| own.failure.is_none())
            || open.is_some_and(|own| own.handle().is_none());
        match attempt
            .failure
            .as_deref()
            .filter(|own| !own.is_empty())
            .zip(open)
        {
            _ if is_published => planner.steps.push(Step::Finish(attempt, None)),
            _ if is_idle && !is_needed => planner.steps.push(Step::Fail(attempt, String::new())),
            Some((failure, content)) => {
                planner
                    .steps
                    .extend(contents::Step::error(content, FAILED, failure).map(Step::Content));
                attempts::plan(planner, attempt);
            }
            None => attempts::plan(planner, attempt),
        }
    }
    // A content that has come back from a backup names a VolumeSnapshot that is gone, and perhaps storage that is not.
    let is_asked_for = |own: &&Content| {
        own.annotations().contains_key(BEING_CREATED)
            && snapshot.snapshots.any_has(Term::ClaimUid(uid))
    };
    let made = temporary
        .filter(|own| own.failure.is_none())
        .and_then(|own| StoredSnapshot::read(own.made.as_ref()?));
    if let Some(content) = open
        .filter(is_asked_for)
        .filter(|_| main.is_none() && temporary.is_some() == made.is_some())
        && let Err(refusal) = begin(planner, content, uid, made)
    {
        planner
            .steps
            .extend(contents::Step::error(content, FAILED, refusal).map(Step::Content));
    }
}

/// What a VolumeSnapshotClass asks for.
#[derive(Default)]
struct Parameters {
    storage_class: Option<String>,
    pause_seconds: Option<u32>,
}

fn parameters_of(content: &Content, snapshot: &Snapshot) -> Result<Parameters, Refusal> {
    let (mut parameters, Some(name)) = (
        Parameters::default(),
        &content.spec.volume_snapshot_class_name,
    ) else {
        return Ok(Parameters::default());
    };
    let missing = || {
        Refusal::NoSnapshot(format!(
            "the VolumeSnapshotClass {name} was not found: create it"
        ))
    };
    for (key, value) in &snapshot
        .snapshot_classes
        .get(name)
        .ok_or_else(missing)?
        .parameters
    {
        match &**key {
            SNAPSHOT_STORAGE_CLASS => {
                parameters.storage_class =
                    Some(value.trim().to_owned()).filter(|own| !own.is_empty())
            }
            MAX_PAUSE => parameters.pause_seconds = Some(pause_seconds(value)?),
            _ if key.starts_with("csi.storage.k8s.io/snapshotter-") => {}
            // A misspelt name must not leave a backup on the node that it is to outlive.
            _ => {
                return Err(Refusal::NoSnapshot(format!(
                    "the VolumeSnapshotClass {name} has the unknown parameter {key:?}: use {SNAPSHOT_STORAGE_CLASS} or {MAX_PAUSE}"
                )));
            }
        }
    }
    Ok(parameters)
}

/// The volume's own options cannot serve, since some are outputs that lead to its storage, and would lead `delete` there.
fn class_beside(volume: &Volume, snapshot: &Snapshot) -> Result<StorageClass, Refusal> {
    let (name, driver) = (
        &volume.spec.storage_class_name,
        volume.driver().unwrap_or_default(),
    );
    let mut options = (volume
        .spec
        .csi
        .as_ref()
        .and_then(|own| own.volume_attributes.clone()))
    .unwrap_or_default();
    if options
        .get("adopted")
        .is_some_and(|own| own == volume.name())
    {
        options.retain(|key, _| [DRIVER_ATTRIBUTE, "path"].contains(&&**key));
        let mut class = StorageClass {
            parameters: Some(options),
            ..StorageClass::default()
        };
        class.metadata.name = Some(name.clone());
        return Ok(class);
    }
    let has_driver = |all: &BTreeMap<String, String>| {
        all.get(DRIVER_ATTRIBUTE)
            .is_some_and(|own| own.trim() == driver)
    };
    let class = snapshot
        .classes
        .get(name)
        .filter(|own| own.parameters.as_ref().is_some_and(has_driver));
    let cause = || {
        format!(
            "it is made in its source's StorageClass, and {name:?} is not one that provisions with {driver}: create that"
        )
    };
    let mut class = class.cloned().ok_or_else(|| Refusal::NoSnapshot(cause()))?;
    // The source's own Secrets take their place, since these may be named by its claim's annotations.
    (class.parameters.iter_mut())
        .for_each(|all| all.retain(|key, _| !key.contains("-secret-name")));
    Ok(class)
}

fn archive_class<'a>(name: &str, snapshot: &'a Snapshot) -> Result<&'a StorageClass, Refusal> {
    let class = snapshot
        .classes
        .get(name)
        .filter(|own| own.provisioner == FLEX_CSI_DRIVER);
    let cause = || {
        format!(
            "{SNAPSHOT_STORAGE_CLASS} is {name:?}: name a StorageClass whose provisioner is {FLEX_CSI_DRIVER}"
        )
    };
    class.ok_or_else(|| Refusal::NoSnapshot(cause()))
}

/// The claim has a name of its own, since a driver or a class may derive the storage's place from that.
fn stand_in_claim(content: &Content, name: &str, bytes: i64, is_block: bool) -> Claim {
    let namespace = &content.spec.volume_snapshot_ref.namespace;
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": bytes.to_string()}},
        "volumeMode": is_block.then_some("Block"),
    });
    serde_json::from_value(
        json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}),
    )
    .unwrap_or_default()
}

fn source_of<'a>(content: &Content, snapshot: &'a Snapshot) -> Result<&'a Volume, Refusal> {
    let namespace = &content.spec.volume_snapshot_ref.namespace;
    let is_own = |own: &&Volume| {
        own.status.phase == "Bound"
            && (own.spec.claim_ref.as_ref()).is_some_and(|own| own.namespace == *namespace)
    };
    let mut volumes = snapshot.volumes.with(Term::Handle(
        content
            .spec
            .source
            .volume_handle
            .as_deref()
            .unwrap_or_default(),
    ));
    let cause = "its claim is not bound to a volume of Flexor's: use a VolumeSnapshotClass of that volume's driver";
    volumes
        .find(is_own)
        .ok_or_else(|| Refusal::NoSnapshot(cause.to_owned()))
}

/// `made` is the temporary snapshot, once that is whole.
fn begin<'a>(
    planner: &mut Planner<'a>,
    content: &'a Content,
    uid: &str,
    made: Option<StoredSnapshot>,
) -> Result<(), Refusal> {
    let snapshot = planner.snapshot;
    match (&made, content.status.creation_time) {
        (Some(made), None) => {
            planner.steps.push(Step::Content(contents::Step::taken(
                content, made, None, false,
            )));
            return Ok(());
        }
        (_, Some(_)) if made.is_none() || content.handle().is_some() => {
            return Err(Refusal::NoSnapshot(
                "it was lost before it reached its class: delete it, and take another".to_owned(),
            ));
        }
        _ => {}
    }
    let parameters = parameters_of(content, snapshot)?;
    let archive = (parameters
        .storage_class
        .as_ref()
        .map(|name| archive_class(name, snapshot)))
    .transpose()?;
    let (is_temporary, packs) = (archive.is_some() && made.is_none(), made.is_some());
    let plain = format!(
        "{SNAPSHOT_PREFIX}{uid}{}",
        if is_temporary { "-temporary" } else { "" }
    );
    let (source, class, claim) = match made {
        Some(made) => {
            let class = archive.ok_or(Refusal::NoSnapshot(format!(
                "its class has lost {SNAPSHOT_STORAGE_CLASS}"
            )))?;
            let size = made
                .bytes
                .saturating_add(made.bytes / ARCHIVE_MARGIN.0 + ARCHIVE_MARGIN.1);
            let claim = stand_in_claim(content, &plain, size, false);
            (Source::of_snapshot(made, None), class.clone(), claim)
        }
        None => {
            let volume = source_of(content, snapshot)?;
            let claim = stand_in_claim(
                content,
                &plain,
                volume.bytes().unwrap_or(0),
                volume.is_block(),
            );
            (
                Source::of_volume(volume),
                class_beside(volume, snapshot)?,
                claim,
            )
        }
    };
    // The archive's first try has the plain name too, although the temporary snapshot was tried before it.
    let is_known = !snapshot.contents.was_listed(&content.name_any());
    let id = if packs {
        format!("archive/{uid}")
    } else {
        uid.to_owned()
    };
    let request = Request::check(
        volume_name(planner, &id, plain, is_known),
        &claim,
        &class,
        snapshot,
    )?;
    let reader = source.choose_reader(planner, None)?;
    let node = match request.check_node(&reader, snapshot) {
        Ok(_) => reader.clone(),
        Err(_) if packs => choose_node(planner, &request, uid, None)?.to_owned(),
        Err(unfit) => {
            return Err(Refusal::NoSnapshot(format!(
                "its source's node {reader} cannot make a volume: {unfit}"
            )));
        }
    };
    let Some(mut manifest) = snapshot.nodes.get(&node).map(|own| request.manifest(own)) else {
        return Ok(());
    };
    let mut about = content.spec.volume_snapshot_ref.clone();
    (about.kind, about.resource_version) = (Some(SNAPSHOT_KIND.to_owned()), None);
    about.api_version = Some("snapshot.storage.k8s.io/v1".to_owned());
    manifest["spec"]["claimRef"] = json!(about);
    manifest["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    manifest["metadata"]["annotations"]
        .as_object_mut()
        .map(|all| all.remove(KEEP_DELETED));
    if !packs {
        let csi = source.volume.spec.csi.as_deref();
        manifest["spec"]["csi"]["nodePublishSecretRef"] = json!(csi.and_then(SecretName::of_mount));
        set_secret(&mut manifest, source.volume.provisioner_secret());
    }
    set_secret(&mut manifest, content.secret().filter(|_| !is_temporary));
    let reading = Reading {
        packs,
        ..source.reading(reader, &[parameters.pause_seconds])?
    };
    let record = if is_temporary {
        Attempt::temporary_name_for(uid)
    } else {
        Attempt::name_for(uid)
    };
    let beginning = Beginning {
        record,
        uid,
        id: &id,
        subject: Subject::Content(content),
        about,
        node: &node,
        manifest,
        source: Some((&source, reading)),
    };
    beginning.begin(planner)
}

fn set_secret(manifest: &mut Value, secret: Option<SecretName>) {
    if let Some(SecretName { namespace, name }) = secret {
        manifest["metadata"]["annotations"][SECRET_NAMESPACE_ANNOTATION] = namespace.into();
        manifest["metadata"]["annotations"][SECRET_NAME_ANNOTATION] = name.into();
    }
}

/// An archive shows what its temporary snapshot does.
fn stored(attempt: &Attempt, volume: Volume, moment: i64) -> StoredSnapshot {
    let mut own = StoredSnapshot::new(volume, moment);
    if let Some(first) = attempt
        .reading
        .snapshot
        .as_deref()
        .and_then(StoredSnapshot::read)
    {
        (own.is_archive, own.bytes, own.is_block, own.moment) =
            (true, first.bytes, first.is_block, first.moment);
    }
    own
}

/// An archive gets its handle before the upload, since a backup tool waits only minutes for that. The handle can never
/// change, so each later try goes into the same volume.
pub fn publish_handle<'a>(planner: &mut Planner<'a>, attempt: &Attempt, volume: &Volume) {
    if let Some(content) =
        content_of(attempt.claim_uid(), planner.snapshot).filter(|own| own.handle().is_none())
    {
        let own = stored(attempt, volume.clone(), 0);
        planner.steps.push(Step::Content(contents::Step::taken(
            content,
            &own,
            Some(own.handle()),
            false,
        )));
    }
}

pub fn report_failure(planner: &mut Planner, attempt: &Attempt, cause: &str) {
    let content = content_of(attempt.claim_uid(), planner.snapshot);
    planner.steps.extend(
        content
            .and_then(|own| contents::Step::error(own, FAILED, cause))
            .map(Step::Content),
    );
}

/// The attempt's volume is whole.
pub fn complete<'a>(planner: &mut Planner<'a>, attempt: &'a Attempt, volume: Volume, cut: Cut) {
    let own = stored(attempt, volume, cut.moment);
    let step = match content_of(attempt.claim_uid(), planner.snapshot) {
        _ if attempt.is_temporary() => Step::KeepTemporary(attempt, own.handle()),
        Some(content) => Step::Content(contents::Step::taken(
            content,
            &own,
            Some(own.handle()),
            true,
        )),
        // Its finalizer was removed by hand, and a backup tool may have kept its handle.
        None => {
            let message = format!(
                "The content has gone, so its storage stays. Its handle is {}",
                own.handle()
            );
            planner.send_warning(
                attempts::subject(attempt, planner.snapshot),
                Problem::new(FAILED, message),
            );
            Step::Finish(attempt, None)
        }
    };
    planner.steps.push(step);
}
