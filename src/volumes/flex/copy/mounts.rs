//! Mounts volumes for the copier, as for a pod that does not exist. So every check that protects a pod's volume holds for
//! it too, and a mount that a crash leaves behind is removed as an orphan.

use std::path::PathBuf;

use flexor_api::{
    Access, AttachmentMetadata, DRIVER_ATTRIBUTE, DriverName, FlexTask, LAST_NODE_OPTION,
    PersistentVolumeRef, SecretName,
};
use kube::ResourceExt;

use super::{CopyFailure, RETRY_DELAYS};
use crate::{
    cluster::pod::PodId,
    copier::messages::Source,
    host::files,
    protocol::options::{ASSUME_BLANK, MountContext, OptionsError},
    state::{
        layout::Target,
        volume::{FlexVolume, Publication},
    },
    support::{Backoff, describe},
    volumes::{
        VolumeError,
        backend::Removal,
        context::Context,
        flex::{
            mount::{
                publish::publish, resize::mounted_publications, test_volume::uid_from,
                unpublish::remove,
            },
            tasks::{TaskControl, secrets_of},
        },
        request::{ForCopier, Publish},
    },
};

const POD: &str = "flexor-copy";

pub fn is_for_copier(cx: &Context, publication: &Publication) -> bool {
    publication.target.starts_with(cx.layout.copy_targets())
}

/// The mounts of real pods. Those that write come first.
pub fn pod_mounts(cx: &Context, volume_id: &str) -> Vec<(Publication, FlexVolume)> {
    let mut all = mounted_publications(cx, volume_id);
    all.retain(|(own, _)| !is_for_copier(cx, own));
    all.sort_by_key(|(_, own)| own.spec.read_only);
    all
}

/// One of the two volumes of a task.
pub struct Mount<'a> {
    cx: &'a Context,
    volume: &'a PersistentVolumeRef,
    secret: Option<&'a SecretName>,
    target: Target,
    moving: Option<String>,
}

impl<'a> Mount<'a> {
    pub fn new(
        cx: &'a Context,
        task: &FlexTask,
        volume: &'a PersistentVolumeRef,
        secret: Option<&'a SecretName>,
        is_block: bool,
    ) -> Self {
        let pod_uid = uid_from(&task.name_any());
        let path = cx
            .layout
            .copy_targets()
            .join(format!("{pod_uid}-{}", uid_from(&volume.handle)));
        let target = Target {
            path,
            pod_uid,
            name: volume.name.clone(),
            is_block,
        };
        Self {
            cx,
            volume,
            secret,
            target,
            moving: task.spec.moving.as_ref().map(|own| own.id.clone()),
        }
    }

    pub fn is(&self, publication: &Publication) -> bool {
        publication.target == self.target.path
    }

    pub fn id(&self) -> &'a str {
        &self.volume.handle
    }

    /// The caller holds the volume's lock until the copier has opened it.
    pub async fn for_reading(&self) -> Result<Source, VolumeError> {
        let (cx, volume) = (self.cx, self.volume);
        let driver: DriverName = volume.driver.parse().map_err(OptionsError::from)?;
        let attaches = cx.catalogue.pin(&driver).await?.capabilities.attach;
        let pods = pod_mounts(cx, self.id());
        // Pods share a device anyway. Any other driver would make a second mount, which may have a cache of its own.
        if let Some((pod, _)) = pods.first().filter(|_| !attaches) {
            return Ok(Source {
                path: pod.target.clone(),
                is_borrowed: true,
            });
        }
        // The first mount of a disk may have to format it, or replay its journal.
        let must_write = attaches && (pods.is_empty() || self.target.is_block);
        let path = self.publish(volume.read_only, !must_write, false).await?;
        Ok(Source {
            path,
            is_borrowed: false,
        })
    }

    /// The volume may be one that no pod will write to.
    pub async fn for_writing(&self, assumes_blank: bool) -> Result<PathBuf, VolumeError> {
        let _lock = self.cx.locks.take(self.id()).await;
        self.publish(false, false, assumes_blank).await
    }

    async fn publish(
        &self,
        is_volume_read_only: bool,
        read_only: bool,
        assumes_blank: bool,
    ) -> Result<PathBuf, VolumeError> {
        let (cx, volume, target) = (self.cx, self.volume, &self.target);
        let mut attributes = volume.options.clone();
        attributes.insert(DRIVER_ATTRIBUTE.to_owned(), volume.driver.clone());
        attributes.extend(assumes_blank.then(|| (ASSUME_BLANK.to_owned(), "true".to_owned())));
        let options = volume
            .mount_options
            .split(',')
            .filter(|own| !matches!(own.trim(), "ro" | ""));
        let request = Publish {
            volume_id: volume.handle.clone(),
            last_node: attributes.remove(LAST_NODE_OPTION),
            attributes,
            is_block: target.is_block,
            fs_type: volume.fs_type.clone(),
            mount_options: options.map(str::to_owned).collect(),
            read_only,
            attachment: AttachmentMetadata {
                read_only: is_volume_read_only,
                access: Some(if is_volume_read_only {
                    Access::Read
                } else {
                    Access::Write
                }),
                claim: volume.claim.clone(),
                bytes: volume.bytes,
                ..AttachmentMetadata::default()
            },
            context: MountContext {
                pod: PodId {
                    namespace: volume.namespace.clone().unwrap_or_default(),
                    name: POD.to_owned(),
                    uid: target.pod_uid.clone(),
                },
                service_account: "default".to_owned(),
                secrets: secrets_of(cx, self.secret).await?,
                ..MountContext::default()
            },
            for_copier: Some(ForCopier {
                secret: self.secret.cloned(),
                moving: self.moving.clone(),
            }),
            ..Publish::default()
        };
        // What an earlier try has left may have died since.
        self.remove().await?;
        Box::pin(publish(cx, &request, target, None)).await?;
        Ok(target.path.clone())
    }

    async fn remove(&self) -> Result<(), VolumeError> {
        match self.cx.table.get(&self.target.path) {
            Some(publication) => remove(self.cx, publication, Removal::Normal).await,
            None => Ok(()),
        }
    }

    /// The task's result tells the controller that the volume is free, so this goes on until it is.
    pub async fn release(&self, control: &TaskControl) {
        let mut backoff = Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]);
        let once = async || {
            let _lock = self.cx.locks.take(self.id()).await;
            self.remove().await
        };
        while let Err(error) = once().await {
            control.report(format!(
                "Waits to unmount {}: {}",
                self.id(),
                describe(&error)
            ));
            backoff.wait().await;
        }
    }

    /// Counts the times that the volume's driver has ended with files that it had not stored.
    pub fn unclean_ends(&self) -> usize {
        let kept = files::list(&self.cx.layout.leftovers()).unwrap_or_default();
        (kept.iter())
            .filter(|own| files::name_of(own).starts_with(&self.volume.name))
            .count()
    }

    pub fn check_clean(&self, unclean_ends: usize) -> Result<(), CopyFailure> {
        (self.unclean_ends() <= unclean_ends)
            .then_some(())
            .ok_or(CopyFailure::Unstored)
    }
}
