//! Removing a volume from the kubelet's target path.

use std::path::Path;

use crate::{
    host::{
        HostError, files,
        mount::{self, Unmount},
        off_thread,
        unmount::{self, UnmountError},
    },
    support::fail_point,
};

/// A live volume is a tmpfs of Flexor's own, so detaching it while it is in use loses nothing.
pub(super) async fn clear_live(target: &Path) -> Result<(), HostError> {
    let target = target.to_owned();
    off_thread(move || {
        // One mount is the usual case, and needs no look at the mount table, which grows with the volumes.
        mount::detach(&target).and_then(|()| files::remove_entry(&target)).or_else(|_| detach_all(&target))
    })
    .await?;
    fail_point("target cleared");
    Ok(())
}

/// A flex volume's target is a bind of the driver's mount. If it were detached while a file is open through it,
/// the driver's `unmount` would succeed with that file still open.
pub(super) async fn clear_flex(target: &Path) -> Result<(), UnmountError> {
    let owned = target.to_owned();
    // The usual case is one mount or none. The removal fails in every other case.
    let at_once = move || {
        let _ = mount::unmount(&owned);
        files::remove_entry(&owned)
    };
    if off_thread(at_once).await.is_err() {
        match unmount::safely(target, unmount::TIMEOUT).await {
            // No file is open, and only a `stat` that hangs keeps the bind busy. The driver's mount stays, and
            // the driver may know how to end it.
            Ok(()) | Err(UnmountError::NotAnswering(_)) => {}
            Err(error) => return Err(error),
        }
        let owned = target.to_owned();
        off_thread(move || detach_all(&owned)).await?;
    }
    fail_point("target cleared");
    Ok(())
}

fn detach_all(target: &Path) -> Result<(), HostError> {
    mount::unmount_all(target, Unmount::Detach).and_then(|()| files::remove_entry(target))
}
