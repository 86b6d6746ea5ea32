//! Leads the copier that reads the source of a move. It follows the pod's writes for as long as it takes, and copies the last
//! changes when the pod has gone.

use std::{
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use flexor_api::{
    CustodyState::{Held, Sealed},
    Cut, FINISH_ANNOTATION, MoveReport,
};
use kube::ResourceExt;

use super::{
    CopyFailure, Work,
    mounts::pod_mounts,
    reading::{Copier, Pace, cut_at},
};
use crate::{
    copier::{
        MEETING_TIMEOUT,
        messages::{Order, Report},
    },
    host::{During, HostError, off_thread_within},
    support::fail_point,
    volumes::{
        VolumeError,
        flex::moving::{custody, is_in_use},
    },
};

/// Between two passes, a move that waits rests this many times as long as a pass takes, and at least this long.
const REST: (u32, Duration) = (10, Duration::from_secs(10));
/// How often it looks for the pod's end, while that is near and while it is not.
const LOOK_PERIODS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];
/// A pod cannot end while the copier's share of its mount holds a disk that the driver has to let go of.
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(5);

async fn identity(folder: &Path) -> Result<(u64, u64), HostError> {
    let read = |path: &Path| {
        path.metadata()
            .map(|own| (own.dev(), own.ino()))
            .during("read", path)
    };
    off_thread_within(MEETING_TIMEOUT, folder, read).await
}

fn lost_its_mount() -> VolumeError {
    CopyFailure::Interrupted("the pod whose mount it shared has ended".to_owned()).into()
}

/// The pod's mount that the copier shares, and what that showed.
pub struct Lender<'a>(&'a Path, (u64, u64));

impl<'a> Lender<'a> {
    /// The caller holds the volume's lock.
    pub async fn of(path: &'a Path) -> Result<Self, HostError> {
        Ok(Self(path, identity(path).await?))
    }
}

impl Work<'_> {
    pub(super) async fn follow(
        &self,
        mut copier: Copier<'_>,
        id: &str,
        lender: Option<Lender<'_>>,
    ) -> Result<Cut, VolumeError> {
        copier.next().await?;
        let mut pace = Pace::default();
        loop {
            let began = Instant::now();
            copier.order(Order::Pass).await?;
            copier.order(Order::Check).await?;
            fail_point("passes");
            if !pace.has_caught_up(began.elapsed()) && self.is_source_in_use() {
                continue;
            }
            let rest = (began.elapsed() * REST.0).max(REST.1);
            let is_free = tokio::select! {
                is_free = self.rest(rest, lender.as_ref()) => is_free?,
                Err(error) = copier.next() => return Err(error.into()),
            };
            if is_free && self.seal(id, lender.as_ref()).await? {
                break;
            }
        }
        let moment = SystemTime::now();
        let Report::Ready = copier.order(Order::LastPass(vec![])).await? else {
            return Err(CopyFailure::NotStill.into());
        };
        fail_point("last pass");
        copier.finish(moment).await?;
        Ok(cut_at(moment, Duration::ZERO))
    }

    fn is_source_in_use(&self) -> bool {
        is_in_use(self.cx, &self.copy.source, Some(&self.source))
    }

    fn may_finish(&self) -> bool {
        self.control
            .seen
            .borrow()
            .annotations()
            .contains_key(FINISH_ANNOTATION)
    }

    /// Returns true as soon as the last changes may be copied, and false when the next pass is due.
    async fn rest(&self, time: Duration, lender: Option<&Lender<'_>>) -> Result<bool, VolumeError> {
        let (mut began, mut last_lent, mut could_finish) =
            (Instant::now(), Instant::now(), self.may_finish());
        while began.elapsed() < time {
            let (is_in_use, may_finish) = (self.is_source_in_use(), self.may_finish());
            self.control.report_move(Some(MoveReport {
                is_in_use,
                ..MoveReport::default()
            }));
            if may_finish && !is_in_use {
                return Ok(true);
            }
            // A pass that began just before the pod's end would make its successor wait.
            if !std::mem::replace(&mut could_finish, may_finish) && may_finish {
                began = Instant::now();
            }
            let is_ending = |Lender(path, _): &Lender| {
                self.cx
                    .table
                    .get::<crate::state::volume::Publication>(path)
                    .is_some()
                    && pod_mounts(self.cx, self.source.id())
                        .iter()
                        .all(|(own, _)| own.target != *path)
            };
            match lender.is_some_and(is_ending) {
                true if last_lent.elapsed() > UNMOUNT_PATIENCE => return Err(lost_its_mount()),
                true => {}
                false => last_lent = Instant::now(),
            }
            tokio::time::sleep(LOOK_PERIODS[usize::from(!may_finish)]).await;
        }
        Ok(false)
    }

    /// From here on, any mount for a pod ends the move. Returns false if a pod has come first.
    async fn seal(&self, id: &str, lender: Option<&Lender<'_>>) -> Result<bool, VolumeError> {
        let _lock = self.cx.locks.take(self.source.id()).await;
        if self.is_source_in_use() {
            return Ok(false);
        }
        // The driver's `unmount` may have emptied or closed what the copier shares.
        if let Some(Lender(_, shared)) = lender
            && identity(&self.source.for_reading().await?.path).await? != *shared
        {
            return Err(lost_its_mount());
        }
        custody::require(self.cx, self.source.id(), id, &[Held, Sealed], Sealed).await?;
        Ok(true)
    }
}
