//! An inline volume's device that its driver will not release.
//!
//! CSI gives an inline volume no step after its pod's, so an error would hold the pod for as long as the driver
//! fails. The kubelet lets a native volume's pod go, and so drivers whose `unmountdevice` never passes are in use.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{Removal, VolumeError, Volumes, record::Device};
use crate::{host::mountinfo, support::lock};

/// Enough for a device that is busy for a moment to be free before its pod's successor wants it.
const TRIES_WITH_THE_POD: u32 = 5;
const PAUSE_STEP: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// By device folder, how often its release has failed, and when it last did.
#[derive(Default)]
pub(super) struct Failures(Mutex<HashMap<PathBuf, (u32, Instant)>>);

impl Failures {
    fn note(&self, folder: &Path, now: Instant) {
        let mut all = lock(&self.0);
        let (count, last) = all.entry(folder.to_owned()).or_insert((0, now));
        (*count, *last) = (count.saturating_add(1), now);
    }

    fn is_lasting(&self, folder: &Path) -> bool {
        lock(&self.0).get(folder).is_some_and(|(count, _)| *count >= TRIES_WITH_THE_POD)
    }

    /// Each pod of such a driver leaves a device, and their tries must not crowd out other calls.
    pub(super) fn is_due(&self, folder: &Path, now: Instant) -> bool {
        lock(&self.0).get(folder).is_none_or(|(count, last)| {
            now >= *last + (PAUSE_STEP * count.saturating_sub(TRIES_WITH_THE_POD)).min(LONGEST_PAUSE)
        })
    }
}

impl Volumes {
    /// Passes also when the device has to stay. Its record then stays too, and it is tried again as an orphan.
    pub(super) async fn release_inline_device(
        &self,
        mut device: Device,
        how: Removal,
    ) -> Result<(), VolumeError> {
        let (folder, mut tried) = (device.folder.clone(), device.clone());
        // The remedy is a mended driver, which the volume's own revision would never reach.
        if self.failures.is_lasting(&folder)
            && let Ok(serving) = self.around.drivers.pin(&device.driver.name).await
        {
            tried.driver.pinned = Some(serving);
        }
        let Err(error) = self.release_device(tried, how).await else {
            lock(&self.failures.0).remove(&folder);
            return Ok(());
        };
        // A pod that has yet to start may want it again, and a failed detach may have done half its work.
        if mountinfo::under(&folder)?.is_empty() && device.progress.boot_id.take().is_some() {
            self.records.save(device.clone()).await?;
        }
        // A pod waits for as long as its disk is in use. Only a driver's failures let it go.
        let is_in_use = matches!(&error, VolumeError::Flex(error) if error.is_in_use());
        if !is_in_use {
            self.failures.note(&folder, Instant::now());
        }
        let has_pod = !self.users_of(&folder).is_empty();
        if has_pod && (is_in_use || how == Removal::Forced || !self.failures.is_lasting(&folder)) {
            return Err(error);
        }
        tracing::warn!(?folder, %error, "a device stays behind its pod");
        self.report_stuck_device(&device, &error);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_holds_its_pod_for_five_tries_and_is_then_tried_ever_more_rarely() {
        let (failures, folder, now) = (Failures::default(), Path::new("/device"), Instant::now());
        let mut seen = vec![];
        for _ in 0..20 {
            let pause = (0..).find(|&seconds| failures.is_due(folder, now + Duration::from_secs(seconds)));
            seen.push((failures.is_lasting(folder), pause.unwrap()));
            failures.note(folder, now);
        }
        assert_eq!(seen[..5], [(false, 0); 5]);
        assert_eq!(seen[5..8], [(true, 0), (true, 30), (true, 60)]);
        assert_eq!(seen[19], (true, 300));
        assert!(!failures.is_lasting(Path::new("/other")));
    }
}
