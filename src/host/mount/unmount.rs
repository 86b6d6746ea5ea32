//! Unmounts a volume's folder without losing writes that have not reached its storage yet.

use std::{
    io::ErrorKind,
    path::Path,
    time::{Duration, Instant},
};

use super::{
    Unmount,
    health::{self, Fault},
    mountinfo,
};
use crate::host::{
    HostError, mount, off_thread_within,
    process::holders::{Holders, InUse},
};

/// A `stat`, such as the kubelet's for its metrics, makes a mount busy for an instant.
const BUSY_GRACE: Duration = Duration::from_secs(1);
/// The timeout for an unmount to which no driver's timeout applies.
pub const TIMEOUT: Duration = Duration::from_secs(90);
const SCAN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum UnmountError {
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    InUse(#[from] InUse),
    #[error(
        "the filesystem {0}. It stays mounted, since it may hold writes that can still land. If it will \
         never recover, use flexor release on the node's agent"
    )]
    NotResponding(Fault),
}

/// Unmounts everything at or beneath the folder. Only a dead filesystem is unmounted while it is in
/// use.
pub async fn safely(folder: &Path, timeout: Duration) -> Result<(), UnmountError> {
    let began = Instant::now();
    let error = loop {
        match unmount_all(folder, timeout, Unmount::Gently).await {
            Ok(()) => return Ok(()),
            Err(error)
                if error.kind() == ErrorKind::ResourceBusy && began.elapsed() < BUSY_GRACE =>
            {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Err(error) => break error,
        }
    };
    let fault = health::fault(folder).await;
    if fault.is_some_and(Fault::is_dead) {
        return Ok(unmount_all(folder, timeout, Unmount::Detach).await?);
    }
    let in_use = users_of(folder).await?;
    Err(match fault {
        Some(fault) if in_use.holders.is_empty() => UnmountError::NotResponding(fault),
        _ if error.kind() == ErrorKind::ResourceBusy => in_use.into(),
        _ => error.into(),
    })
}

/// Like [`safely`], but also unmounts a filesystem that does not respond. Its pending writes may be
/// lost.
pub async fn force_unmount(folder: &Path) -> Result<(), UnmountError> {
    if health::fault(folder).await.is_none() {
        return safely(folder, TIMEOUT).await;
    }
    let (own, others): (Vec<_>, Vec<_>) = mountinfo::read()?
        .into_iter()
        .partition(|mount| mount.point.starts_with(folder));
    // A forced unmount would also abort the filesystem for its other users, and it may still
    // recover for them.
    let is_shared = others
        .iter()
        .any(|other| own.iter().any(|mount| mount.device == other.device));
    Ok(unmount_all(
        folder,
        TIMEOUT,
        if is_shared {
            Unmount::Detach
        } else {
            Unmount::Force
        },
    )
    .await?)
}

/// The processes that have a file open through the folder. There may be none.
pub async fn users_of(folder: &Path) -> Result<InUse, HostError> {
    let holders = off_thread_within(SCAN_TIMEOUT, folder, |folder| {
        Ok(Holders::of_folder(folder))
    })
    .await?;
    Ok(InUse {
        path: folder.to_owned(),
        holders,
    })
}

async fn unmount_all(folder: &Path, timeout: Duration, how: Unmount) -> Result<(), HostError> {
    // Use two closures, so that `off_thread_within` treats them as different work. A normal unmount
    // that hangs then does not keep the other kinds from starting.
    match how {
        Unmount::Gently => {
            off_thread_within(timeout, folder, |folder| {
                mount::unmount_all(folder, Unmount::Gently)
            })
            .await
        }
        _ => {
            off_thread_within(timeout, folder, move |folder| {
                mount::unmount_all(folder, how)
            })
            .await
        }
    }
}
