//! Defines the trait that each kind of volume implements, and the steps that all kinds share.

use std::path::Path;

use async_trait::async_trait;

use super::{
    context::Context,
    error::VolumeError,
    request::{Plugin, Publish},
};
use crate::state::{
    layout::Target,
    volume::{Kind, Phase, Publication},
};

/// The caller of each method holds the volume's lock.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Mounts the volume on the target. `earlier` is the record of a previous publish to the same
    /// target.
    async fn publish(
        &self,
        request: &Publish,
        target: &Target,
        earlier: Option<Publication>,
    ) -> Result<(), VolumeError>;

    /// Undoes a publication in any phase, and removes its record.
    async fn remove(&self, publication: Publication, how: Removal) -> Result<(), VolumeError>;

    /// Unmounts and removes a target that has no record.
    async fn clear_target(&self, target: &Path) -> Result<(), VolumeError>;

    /// Rebuilds enough of a lost record, from the state of the node, to remove the volume. Returns
    /// `None` if no part of the volume is on the node.
    fn rebuild(&self, volume_id: &str, target: &Target) -> Option<Kind>;
}

pub struct Backends {
    pub flex: Box<dyn Backend>,
    pub live: Box<dyn Backend>,
}

impl Backends {
    pub fn get(&self, plugin: Plugin) -> &dyn Backend {
        match plugin {
            Plugin::Flex | Plugin::Mount => &*self.flex,
            Plugin::Live => &*self.live,
        }
    }

    /// Removes the publication with the backend that made it.
    pub async fn remove(&self, publication: Publication, how: Removal) -> Result<(), VolumeError> {
        self.get(Plugin::of(&publication.kind))
            .remove(publication, how)
            .await
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Normal,
    /// An administrator asked for the removal. The driver's `unmount` and `unmountdevice` are not
    /// called, and its `detach` is allowed to fail.
    Forced,
}

/// Records that a removal has begun. Returns the phase that the publication had reached.
pub async fn begin_removal(cx: &Context, publication: &mut Publication) -> Phase {
    let was = std::mem::replace(&mut publication.phase, Phase::Removing);
    cx.table.save_or_remember(publication.clone()).await;
    was
}

/// Marks the publication Ready, or undoes it with `remove` if the mount failed. The kubelet does
/// not unpublish after an error, unless it is told that the outcome is uncertain.
pub async fn finish_publish<F: Future<Output = Result<(), VolumeError>>>(
    cx: &Context,
    mut publication: Publication,
    outcome: Result<(), VolumeError>,
    remove: impl FnOnce(Publication) -> F,
) -> Result<(), VolumeError> {
    // The backend may have updated the record while it mounted the volume.
    publication = cx.table.get(&publication.target).unwrap_or(publication);
    let ready = Publication {
        phase: Phase::Ready,
        ..publication.clone()
    };
    let cause = match outcome {
        Ok(()) => match cx.table.save(ready).await {
            Ok(()) => return Ok(()),
            Err(error) => error.into(),
        },
        Err(cause) => cause,
    };
    // A volume that has been in use may hold data, which undoing the publication would discard.
    if publication.phase == Phase::Ready {
        return Err(VolumeError::FailedWithoutCleanup(Box::new(cause)));
    }
    match remove(publication).await {
        Ok(()) => Err(cause),
        Err(undo) => Err(VolumeError::NotUndone {
            cause: Box::new(cause),
            undo: Box::new(undo),
        }),
    }
}
