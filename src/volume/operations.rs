//! The attach, detach and expand calls that the controller asks this node to make.

use super::{
    VolumeError, Volumes,
    detach::attachment_key,
    record::{DriverUse, Reattachment},
};
use crate::{
    api::{Action, DriverName, Operation, PersistentVolumeRef},
    flex::{
        driver::Caller,
        options::{OptionsError, VolumeSpec},
    },
    host::files,
    support::lock,
};

impl Volumes {
    /// Returns the device of an attach.
    pub async fn perform(&self, operation: &Operation) -> Result<String, VolumeError> {
        let volume = &operation.volume;
        let _turn = self.locks.take(&volume.handle).await;
        let driver: DriverName = volume.driver.parse().map_err(OptionsError::from)?;
        if operation.node == self.around.node
            && let Some(outdated) = self.records.get::<Reattachment>(volume.handle.as_ref())
        {
            self.records.remove(&outdated).await?;
        }
        match operation.action {
            Action::Attach => return self.attach(operation, &driver).await,
            Action::Detach => self.detach(operation, &driver).await?,
            Action::Unknown => return Err(VolumeError::UnknownAction),
            Action::Expand => {
                let folder = self.around.layout.device_folder(&driver, &volume.name, None);
                let (new, old) = (operation.new_bytes.unwrap_or(0), operation.old_bytes.unwrap_or(0));
                self.serving_caller(operation, &driver)
                    .await?
                    .expand_volume(&spec_of(volume), &folder, new, old)
                    .await?;
            }
        }
        Ok(String::new())
    }

    async fn serving_caller(
        &self,
        operation: &Operation,
        driver: &DriverName,
    ) -> Result<Caller, VolumeError> {
        let pinned = Some(self.around.drivers.pin(driver).await?);
        // Before its first attach the driver has been told no secret.
        let saw_secrets = operation.volume.has_secrets && operation.action != Action::Attach;
        self.caller(
            &DriverUse { name: driver.clone(), pinned, saw_secrets },
            &spec_of(&operation.volume),
            &operation.volume.handle,
            None,
        )
        .await
    }

    async fn attach(&self, operation: &Operation, driver: &DriverName) -> Result<String, VolumeError> {
        let (volume, caller) = (&operation.volume, self.serving_caller(operation, driver).await?);
        if !caller.driver.capabilities.attach {
            return Ok(String::new());
        }
        let _turn = self.locks.take(&attachment_key(driver, &volume.name)).await;
        self.note_attached(&volume.handle, driver, &spec_of(volume)).await;
        Ok(caller.attach(&spec_of(volume), &operation.node).await?)
    }

    async fn detach(&self, operation: &Operation, driver: &DriverName) -> Result<(), VolumeError> {
        let (volume, layout) = (&operation.volume, &self.around.layout);
        let is_own = operation.node == self.around.node;
        if is_own {
            self.release_devices_of(&volume.handle).await?;
        }
        let marker = layout.detach_marker(driver, &volume.name, &operation.node);
        let call = async {
            let key = attachment_key(driver, &volume.name);
            let _turn = self.locks.take(&key).await;
            if is_own {
                self.check_detachable(operation, &key).await?;
            }
            if self.stuck.is_released(operation) {
                return Ok(files::remove_file(&marker)?);
            }
            let caller = self.serving_caller(operation, driver).await?;
            Ok(caller.detach(&spec_of(volume), &operation.node, !operation.never_attached, &marker).await?)
        };
        // The device folder may be in use on this node while it detaches for a node that has failed.
        let listed_as =
            if is_own { layout.device_folder(driver, &volume.name, None) } else { marker.clone() };
        call.await.inspect_err(|error| self.report_stuck_detach(operation, &listed_as, error))?;
        self.clear_stuck_device(&listed_as);
        if is_own {
            self.forget_disks(&volume.handle).await?;
        }
        lock(&self.redactors).remove(&volume.handle);
        Ok(())
    }
}

fn spec_of(volume: &PersistentVolumeRef) -> VolumeSpec {
    VolumeSpec {
        name: volume.name.clone(),
        namespace: volume.namespace.clone(),
        fs_type: volume.fs_type.clone(),
        read_only: volume.read_only,
        options: volume.options.clone(),
    }
}
