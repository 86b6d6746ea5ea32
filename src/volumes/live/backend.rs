//! Implements [`Backend`] for live volumes.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;

use super::{
    attributes::Attributes,
    error::ProjectionError,
    projector::{LiveSettings, Projector},
    volume::{self, LiveVolume},
};
use crate::{
    host::{
        files,
        mount::{self, mountinfo},
        off_thread,
    },
    state::{
        layout::Target,
        volume::{Kind, Phase, Publication},
    },
    support::{Task, fail_point},
    volumes::{
        backend::{Backend, Removal, begin_removal, finish_publish},
        context::Context,
        error::VolumeError,
        request::Publish,
    },
};

#[derive(Clone)]
pub struct LiveBackend(Arc<Projector>);

#[async_trait]
impl Backend for LiveBackend {
    async fn publish(
        &self,
        request: &Publish,
        target: &Target,
        earlier: Option<Publication>,
    ) -> Result<(), VolumeError> {
        let cx = &*self.0.cx;
        let attributes = Attributes::parse(&request.attributes).map_err(ProjectionError::from)?;
        let publication = Publication {
            volume_id: request.volume_id.clone(),
            target: target.path.clone(),
            pod: request.context.pod.clone(),
            name: target.name.clone(),
            phase: Phase::Making,
            kind: Kind::Live(request.attributes.clone()),
        };
        match earlier {
            // Running containers would keep using the old mount, so the mount is never replaced.
            Some(earlier)
                if earlier.phase == Phase::Ready && mount::state(&target.path)?.is_mount() =>
            {
                return match &earlier.kind {
                    kind if *kind == publication.kind => Ok(()),
                    Kind::Live(lost) if lost.is_empty() => {
                        let repaired = Publication {
                            phase: Phase::Ready,
                            ..publication
                        };
                        self.resume(&repaired);
                        Ok(cx.table.save(repaired).await?)
                    }
                    _ => Err(VolumeError::Incompatible),
                };
            }
            Some(earlier) => self.remove(earlier, Removal::Normal).await?,
            None => {}
        }
        let volume = volume::prepare(
            &self.0,
            &publication.pod,
            &target.name,
            &target.path,
            attributes,
        )
        .await?;
        cx.table.save(publication.clone()).await?;
        let mounted = off_thread(move || Ok(volume.mount()))
            .await
            .map_err(ProjectionError::from)
            .flatten();
        fail_point("projected");
        let start_updater = |volume: LiveVolume| self.set_updater(&target.path, volume.start());
        finish_publish(
            cx,
            publication,
            mounted.map(start_updater).map_err(Into::into),
            |failed| self.remove(failed, Removal::Normal),
        )
        .await
    }

    async fn remove(&self, mut publication: Publication, _: Removal) -> Result<(), VolumeError> {
        let cx = &*self.0.cx;
        begin_removal(cx, &mut publication).await;
        if let Some(updater) = cx
            .table
            .with_mount(&publication.target, |row| row.updater.take())
        {
            updater.stop().await;
        }
        self.clear_target(&publication.target).await?;
        Ok(cx.table.remove(&publication).await?)
    }

    /// A live volume is a tmpfs of Flexor's own, so a lazy unmount loses nothing.
    async fn clear_target(&self, target: &Path) -> Result<(), VolumeError> {
        let target = target.to_owned();
        off_thread(move || {
            // Usually there is only one mount. That case avoids reading the mount table, which
            // grows with the number of volumes.
            mount::detach(&target)
                .and_then(|()| files::remove_entry(&target))
                .or_else(|_| files::detach_and_remove(&target))
        })
        .await?;
        fail_point("target cleared");
        Ok(())
    }

    fn rebuild(&self, _: &str, target: &Target) -> Option<Kind> {
        let is_tmpfs =
            is_mounted(&target.path) && mountinfo::at(&target.path).ok()??.fs_type == "tmpfs";
        is_tmpfs.then(|| Kind::Live(Default::default()))
    }
}

impl LiveBackend {
    pub fn new(cx: Arc<Context>, settings: LiveSettings) -> Self {
        Self(Arc::new(Projector::new(cx, settings)))
    }

    /// Takes over the volumes that an earlier process mounted.
    pub fn resume_all(&self) {
        let is_live = |found: &Publication| {
            found.phase == Phase::Ready && matches!(found.kind, Kind::Live(_))
        };
        // After a reboot the tmpfs has gone, and the kubelet publishes the volume again.
        for publication in self
            .0
            .cx
            .table
            .find(is_live)
            .iter()
            .filter(|found| is_mounted(&found.target))
        {
            self.resume(publication);
        }
    }

    fn resume(&self, publication: &Publication) {
        if let Publication {
            target,
            pod,
            name,
            kind: Kind::Live(attributes),
            ..
        } = publication.clone()
        {
            self.set_updater(
                &publication.target,
                volume::adopt(&self.0, pod.uid, name, target, attributes),
            );
        }
    }

    fn set_updater(&self, target: &Path, updater: Task) {
        self.0
            .cx
            .table
            .with_mount(target, |row| row.updater = Some(updater));
    }
}

fn is_mounted(target: &Path) -> bool {
    mount::state(target).is_ok_and(mount::State::is_mount)
}
