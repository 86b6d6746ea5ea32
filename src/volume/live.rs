//! Publishing a live volume.

use super::{
    Removal, VolumeError, Volumes,
    layout::Target,
    record::{Kind, Phase, Publication},
    request::Publish,
};
use crate::{
    host::{mount, off_thread},
    projection::{LiveVolume, ProjectionError, attributes::Attributes},
    support::{fail_point, lock},
};

impl Volumes {
    pub(super) async fn publish_live(
        &self,
        request: &Publish,
        target: &Target,
        earlier: Option<Publication>,
    ) -> Result<(), VolumeError> {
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
            // Running containers would keep the old mount, so it is never replaced.
            Some(earlier) if earlier.phase == Phase::Ready && mount::state(&target.path)?.is_mount() => {
                return match &earlier.kind {
                    kind if *kind == publication.kind => Ok(()),
                    Kind::Live(lost) if lost.is_empty() => {
                        let mended = Publication { phase: Phase::Ready, ..publication };
                        self.resume(&mended);
                        Ok(self.records.save(mended).await?)
                    }
                    _ => Err(VolumeError::Incompatible),
                };
            }
            Some(earlier) => self.remove(earlier, Removal::Normal).await?,
            None => {}
        }
        let volume =
            self.around.projector.prepare(&publication.pod, &target.name, &target.path, attributes).await?;
        self.records.save(publication.clone()).await?;
        let mounted = off_thread(move || Ok(volume.mount())).await.map_err(ProjectionError::from).flatten();
        fail_point("projected");
        let follow =
            |volume: LiveVolume| _ = lock(&self.followers).insert(target.path.clone(), volume.start());
        self.settle(publication, mounted.map(follow).map_err(Into::into)).await
    }

    pub(super) fn resume_live_volumes(&self) {
        let is_mounted =
            |publication: &Publication| mount::state(&publication.target).is_ok_and(mount::State::is_mount);
        for publication in self
            .records
            .find::<Publication>(|found| found.phase == Phase::Ready && matches!(found.kind, Kind::Live(_)))
        {
            // After a reboot the tmpfs has gone, and the kubelet publishes anew.
            if is_mounted(&publication) {
                self.resume(&publication);
            }
        }
    }

    fn resume(&self, publication: &Publication) {
        let Publication { target, pod, name, kind: Kind::Live(attributes), .. } = publication.clone() else {
            return;
        };
        lock(&self.followers)
            .insert(target.clone(), self.around.projector.adopt(pod.uid, name, target, attributes));
    }
}
