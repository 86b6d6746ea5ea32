//! Removes a flex volume from the kubelet's target path.

use std::path::Path;

use crate::{
    host::{
        files,
        mount::{
            self,
            unmount::{self, UnmountError},
        },
        off_thread,
    },
    support::fail_point,
};

/// A flex volume's target is a bind mount of the driver's mount. If the target were unmounted
/// lazily while a file is open through it, the driver's `unmount` would succeed with that file
/// still open.
pub async fn clear(target: &Path) -> Result<(), UnmountError> {
    let owned = target.to_owned();
    // This fast path handles the usual case of one mount or none. If mounts remain, the removal
    // fails and the slow path runs.
    let at_once = move || {
        let _ = mount::unmount_top(&owned);
        files::remove_entry(&owned)
    };
    if off_thread(at_once).await.is_err() {
        match unmount::safely(target, unmount::TIMEOUT).await {
            // No file is open, and only a hanging `stat` keeps the bind mount busy. The driver's
            // mount stays, and the driver may know how to remove it.
            Ok(()) | Err(UnmountError::NotResponding(_)) => {}
            Err(error) => return Err(error),
        }
        let owned = target.to_owned();
        off_thread(move || files::detach_and_remove(&owned)).await?;
    }
    fail_point("target cleared");
    Ok(())
}
