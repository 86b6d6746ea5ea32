//! Does the tasks that fill a new volume from another: a clone, a snapshot, a restore or a move.

mod error;
mod following;
mod helper;
mod mounts;
mod peer;
mod reading;
mod shortcut;
mod stillness;
mod turns;

use std::{net::IpAddr, sync::Mutex, time::Duration};

use flexor_api::{
    Action, ArchiveIn, CopySpec,
    CustodyState::{Arriving, Filled},
    Cut, FlexTask, FlexTaskStatus,
};
use futures::future::OptionFuture;
use kube::ResourceExt;
use tokio::sync::watch;

pub use self::{
    error::CopyFailure,
    mounts::{Mount, is_for_copier},
    stillness::end_left_pauses,
    turns::Turns,
};
use self::{
    following::Lender,
    peer::{Announcement, OtherSide},
    reading::{Copier, cut_at, wait_for_writers},
};
use super::{
    moving::custody,
    tasks::{Done, TaskControl},
};
use crate::{
    copier::{
        MEETING_TIMEOUT,
        messages::{Job, Meeting, Peer},
    },
    host::off_thread,
    state::mount_files::Marker,
    support::{Backoff, fail_point, lock},
    volumes::{VolumeError, context::Context},
};

const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];
/// A copier that is killed this often, as for lack of memory, would be killed again.
const MAX_KILLS: usize = 5;

/// A restore of etcd can bring a finished copy back, which must not overwrite what a pod has written since.
fn made_before(cx: &Context, volume_id: &str) -> Option<Cut> {
    let marker = cx.layout.made_marker(volume_id).metadata();
    Some(cut_at(
        marker.and_then(|own| own.modified()).ok()?,
        Duration::ZERO,
    ))
}

pub async fn record_made(cx: &Context, volume_id: &str) -> Result<(), VolumeError> {
    let marker = Marker(cx.layout.made_marker(volume_id));
    Ok(off_thread(move || marker.set(true)).await?)
}

pub async fn run(
    cx: &Context,
    task: &FlexTask,
    control: &TaskControl,
) -> Result<Done, VolumeError> {
    let (spec, copy) = (
        &task.spec,
        task.spec.copy.as_deref().ok_or(CopyFailure::NoSource)?,
    );
    if spec.action == Action::Clone {
        return shortcut::make(cx, task, copy, control).await;
    }
    let is_block = |place| copy.is_block && copy.archive != Some(place);
    let work = Work {
        cx,
        task,
        copy,
        control,
        source: Mount::new(
            cx,
            task,
            &copy.source,
            copy.source_secret.as_ref(),
            is_block(ArchiveIn::Source),
        ),
        destination: Mount::new(
            cx,
            task,
            &spec.volume,
            spec.secret.as_ref(),
            is_block(ArchiveIn::Destination),
        ),
        sent: Mutex::default(),
    };
    let (fills, unclean_ends) = (spec.action != Action::Send, work.destination.unclean_ends());
    let made = made_before(cx, &spec.volume.handle).filter(|_| fills && spec.moving.is_none());
    let outcome = match made {
        Some(cut) => Ok(cut),
        None => work.try_until_it_ends().await,
    };
    fail_point("copied");
    work.source.release(control).await;
    work.destination.release(control).await;
    let cut = outcome?;
    if fills {
        work.destination.check_clean(unclean_ends)?;
        record_made(cx, &spec.volume.handle).await?;
        work.mark_moved_copy(Filled).await?;
    }
    Ok(Done {
        cut: Some(cut),
        ..Done::default()
    })
}

struct Work<'a> {
    cx: &'a Context,
    task: &'a FlexTask,
    copy: &'a CopySpec,
    control: &'a TaskControl,
    source: Mount<'a>,
    destination: Mount<'a>,
    /// The number of the last try that a sender has served, and what it has sent.
    sent: Mutex<(Option<u64>, Cut)>,
}

impl Work<'_> {
    async fn mark_moved_copy(&self, state: flexor_api::CustodyState) -> Result<(), VolumeError> {
        let (Some(moving), handle) = (&self.task.spec.moving, &self.task.spec.volume.handle) else {
            return Ok(());
        };
        let _lock = self.cx.locks.take(handle).await;
        custody::require(self.cx, handle, &moving.id, &[Arriving, Filled], state).await
    }

    async fn try_until_it_ends(&self) -> Result<Cut, VolumeError> {
        let action = self.task.spec.action;
        let other = (action != Action::Copy)
            .then(|| OtherSide::watch(self.cx, &self.copy.peer))
            .transpose()?;
        let (mut backoff, mut kills) = (Backoff::new(RETRY_DELAYS[0], RETRY_DELAYS[1]), 0);
        loop {
            let outcome = match &other {
                None => self.copy_here().await,
                Some(other) if action == Action::Send => self.send(other).await,
                Some(other) => self.receive(other).await,
            };
            match outcome {
                Err(VolumeError::Copy(
                    error @ (CopyFailure::Interrupted(_) | CopyFailure::Ended(..)),
                )) if kills < MAX_KILLS => {
                    kills += usize::from(matches!(error, CopyFailure::Ended(..)));
                    self.control.report_move(None);
                    self.control.report_error(Some(error.to_string()));
                    self.unless_cancelled(backoff.wait()).await?;
                }
                ended => return ended,
            }
        }
    }

    /// A mount or an unmount is never cut short, so only the waits and the copier go through this.
    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T, CopyFailure> {
        tokio::select! {
            biased;
            () = self.control.cancelled() => Err(CopyFailure::Cancelled),
            done = work => Ok(done),
        }
    }

    async fn take_turn<'a>(&self, turns: &'a Turns) -> Result<impl Sized + use<'a>, CopyFailure> {
        self.control.report("Waits for other copies on its node");
        let namespace = self
            .task
            .spec
            .volume
            .namespace
            .as_deref()
            .unwrap_or_default();
        let turn = self.unless_cancelled(turns.take(namespace)).await;
        self.control.report("Mounts the volumes");
        turn
    }

    fn job(&self, other: Option<(&OtherSide, Vec<u8>, Meeting)>) -> Job {
        Job {
            lock: self.cx.layout.call_lock(&self.task.name_any()),
            source: None,
            destination: None,
            peer: other.map(|(side, public_key, meeting)| Peer {
                own_key: side.own_key.clone(),
                public_key,
                meeting,
            }),
            archive: self.copy.archive,
            bytes: self.task.spec.volume.bytes.unwrap_or(0).cast_unsigned(),
        }
    }

    fn address(&self) -> Result<IpAddr, CopyFailure> {
        let text = &self.copy.address;
        (text.parse()).map_err(|_| {
            CopyFailure::Failed(format!(
                "the receiving Node's address is {text:?}: give it an InternalIP"
            ))
        })
    }

    /// `obsolete` completes when the copier's work has lost its point.
    async fn read(
        &self,
        mut job: Job,
        obsolete: impl Future<Output = ()>,
    ) -> Result<Cut, VolumeError> {
        let lock = self
            .unless_cancelled(self.cx.locks.take(self.source.id()))
            .await?;
        job.source = Some(self.source.for_reading().await?);
        let work = async {
            let started = tokio::time::timeout(
                MEETING_TIMEOUT * 2,
                Copier::start(self.cx, self.control, &job),
            )
            .await;
            let (copier, _) = started.map_err(|_| {
                CopyFailure::Failed("the source's mount does not answer".to_owned())
            })??;
            let lender = (job.source.as_ref().filter(|own| own.is_borrowed)).map(|own| &*own.path);
            let Some(moving) = &self.task.spec.moving else {
                drop(lock);
                return copier.read(self.cx, self.copy, lender).await;
            };
            let lender = OptionFuture::from(lender.map(Lender::of))
                .await
                .transpose()?;
            drop(lock);
            self.follow(copier, &moving.id, lender).await
        };
        self.unless_cancelled(unless_obsolete(work, obsolete))
            .await?
    }

    async fn copy_here(&self) -> Result<Cut, VolumeError> {
        self.unless_cancelled(wait_for_writers(self.cx, self.copy, self.control))
            .await?;
        let _turn = self.take_turn(&self.cx.reading_turns).await?;
        let destination = Some(
            self.destination
                .for_writing(self.copy.assumes_blank)
                .await?,
        );
        self.read(
            Job {
                destination,
                ..self.job(None)
            },
            std::future::pending(),
        )
        .await
    }

    /// It ends only with the receiver, which may need the source again.
    async fn send(&self, other: &OtherSide) -> Result<Cut, VolumeError> {
        loop {
            let (served, cut) = *lock(&self.sent);
            let next = async {
                let asked = other
                    .until(|own| own.filter(|own| Some(own.number) != served))
                    .await;
                wait_for_writers(self.cx, self.copy, self.control).await;
                asked.number
            };
            let number = tokio::select! {
                biased;
                () = other.success() => return Ok(cut),
                number = self.unless_cancelled(next) => number?,
            };
            let turn = self.take_turn(&self.cx.reading_turns).await?;
            self.control.report_move(None);
            // The answer makes the receiver give up a whole copy, which must not happen once this node has handed over.
            if let Some(moving) = &self.task.spec.moving {
                custody::admit(
                    self.cx,
                    self.source.id(),
                    &self.copy.source.name,
                    custody::User::Move(&moving.id),
                )
                .await?;
            }
            other.announce(self.control, number, None);
            self.control.report("Waits for the other node");
            let answer = other.until(|own| match own.filter(|own| own.number == number) {
                Some(Announcement { key, port, .. }) => port.map(|port| Some((key, port))),
                None => Some(None),
            });
            // A receiver that is busy must not keep the turn from other copies.
            let Ok(Some((key, port))) = self
                .unless_cancelled(tokio::time::timeout(MEETING_TIMEOUT, answer))
                .await?
            else {
                continue;
            };
            lock(&self.sent).0 = Some(number);
            let job = self.job(Some((
                other,
                key,
                Meeting::Connect((self.address()?, port).into()),
            )));
            let has_begun_again =
                other.until(|own| own.filter(|own| own.number != number).map(drop));
            let reading = self.read(job, has_begun_again);
            let cut = with_turn(
                turn,
                self.control.status.subscribe(),
                |own| own.as_ref(),
                reading,
            )
            .await?;
            lock(&self.sent).1 = cut;
            self.control
                .report("Waits for the other node to verify the copy");
        }
    }

    async fn receive(&self, other: &OtherSide) -> Result<Cut, VolumeError> {
        let number = fastrand::u64(..);
        other.announce(self.control, number, None);
        let answer = other.until(|own| own.filter(|own| own.number == number));
        let key = self.unless_cancelled(answer).await?.key;
        self.mark_moved_copy(Arriving).await?;
        let turn = self.take_turn(&self.cx.receiving_turns).await?;
        let job = Job {
            destination: Some(
                self.destination
                    .for_writing(self.copy.assumes_blank)
                    .await?,
            ),
            ..self.job(Some((other, key.clone(), Meeting::Listen(self.address()?))))
        };
        let work = async {
            let (copier, port) = Copier::start(self.cx, self.control, &job).await?;
            other.announce(self.control, number, port);
            Ok(copier.end().await?)
        };
        let has_restarted = other.until(|own| own.filter(|own| own.key != key).map(drop));
        let work = with_turn(turn, other.status.clone(), |own| Some(own), work);
        self.unless_cancelled(unless_obsolete(work, has_restarted))
            .await?
    }
}

/// Holds the turn during the work. A move gives it up once its sender has caught up, since it may then wait for days.
async fn with_turn<S, T>(
    turn: impl Sized,
    mut sender: watch::Receiver<S>,
    status: fn(&S) -> Option<&FlexTaskStatus>,
    work: impl Future<Output = T>,
) -> T {
    let give_up = async {
        let _ = sender
            .wait_for(|own| status(own).is_some_and(|own| own.moving.is_some()))
            .await;
        drop(turn);
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = give_up => never,
    }
}

async fn unless_obsolete(
    work: impl Future<Output = Result<Cut, VolumeError>>,
    obsolete: impl Future<Output = ()>,
) -> Result<Cut, VolumeError> {
    tokio::select! {
        outcome = work => outcome,
        () = obsolete => Err(CopyFailure::Interrupted("the other node has begun again".to_owned()).into()),
    }
}
