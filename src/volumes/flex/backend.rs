//! Implements [`Backend`] for flex volumes.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;

use super::{
    mount::{publish, refresh, target, unpublish},
    rebuild::rebuild_volume,
};
use crate::{
    state::{
        layout::Target,
        volume::{Kind, Publication},
    },
    volumes::{
        backend::{Backend, Removal},
        context::Context,
        error::VolumeError,
        request::Publish,
    },
};

pub struct FlexBackend(pub Arc<Context>);

#[async_trait]
impl Backend for FlexBackend {
    async fn publish(
        &self,
        request: &Publish,
        target: &Target,
        earlier: Option<Publication>,
    ) -> Result<(), VolumeError> {
        publish::publish(&self.0, request, target, earlier).await?;
        refresh::start(&self.0, &target.path, false);
        self.0.published.notify_waiters();
        if request.is_unattached {
            self.0.uses_changed.notify_one();
        }
        Ok(())
    }

    async fn remove(&self, publication: Publication, how: Removal) -> Result<(), VolumeError> {
        let target = publication.target.clone();
        let outcome = unpublish::remove(&self.0, publication, how).await;
        // A daemon that still has data to store may be waiting for new credentials.
        outcome.inspect_err(|_| refresh::start(&self.0, &target, true))
    }

    async fn clear_target(&self, target: &Path) -> Result<(), VolumeError> {
        Ok(target::clear(target).await?)
    }

    fn rebuild(&self, volume_id: &str, target: &Target) -> Option<Kind> {
        Some(Kind::Flex(Box::new(rebuild_volume(
            &self.0, volume_id, target,
        )?)))
    }
}
