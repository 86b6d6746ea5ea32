//! Leads the copier that reads the source through its passes, and through the pause for the last one.

use std::{
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use flexor_api::{CopySpec, Cut, MAX_PAUSE, Transfer, show_bytes};

use super::{
    CopyFailure,
    helper::Helper,
    mounts::pod_mounts,
    stillness::{Lookout, Paused, writers},
};
use crate::{
    copier::{
        COPY,
        messages::{Job, Order, Report},
    },
    support::fail_point,
    volumes::{VolumeError, context::Context, flex::tasks::TaskControl},
};

/// Each pass under running pods leaves less for the pause. They end here, or when one is quick or no longer shorter.
const MAX_PASSES: usize = 6;
const QUICK_PASS: Duration = Duration::from_millis(200);
const WRITER_PERIOD: Duration = Duration::from_secs(1);

pub fn cut_at(moment: SystemTime, paused: Duration) -> Cut {
    let since = moment
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    Cut {
        moment: since.as_nanos().try_into().unwrap_or(0),
        paused_milliseconds: paused.as_millis().try_into().unwrap_or(u32::MAX),
    }
}

/// Says when further passes would not shorten the last one.
#[derive(Default)]
pub struct Pace {
    passes: usize,
    last: Option<Duration>,
}

impl Pace {
    pub fn has_caught_up(&mut self, took: Duration) -> bool {
        let is_no_shorter = self
            .last
            .replace(took)
            .is_some_and(|last| took > last / 4 * 3);
        self.passes += if took < QUICK_PASS || is_no_shorter {
            MAX_PASSES
        } else {
            1
        };
        self.passes >= MAX_PASSES
    }
}

pub struct Copier<'a> {
    process: Helper,
    control: &'a TaskControl,
    /// What it had read at its last report.
    bytes: u64,
}

impl<'a> Copier<'a> {
    /// Returns when the volumes are open, with the port of a receiver.
    pub async fn start(
        cx: &Context,
        control: &'a TaskControl,
        job: &Job,
    ) -> Result<(Self, Option<u16>), CopyFailure> {
        let process = Helper::start(cx, COPY, job).await?;
        let mut copier = Self {
            process,
            control,
            bytes: 0,
        };
        match copier.next().await? {
            Report::Opened(port) => Ok((copier, port)),
            other => Err(unexpected(other)),
        }
    }

    pub async fn next(&mut self) -> Result<Report, CopyFailure> {
        loop {
            match self.process.hear().await? {
                Report::Progress { bytes: 0, files: 0 } => {}
                Report::Progress { bytes, files } => {
                    // The copier reports once a second.
                    let rate = bytes.saturating_sub(std::mem::replace(&mut self.bytes, bytes));
                    self.control.report_error(None);
                    if rate > 0 {
                        let transfer = Transfer {
                            bytes: bytes.cast_signed(),
                            bytes_per_second: rate.cast_signed(),
                        };
                        let [bytes, rate] = [bytes, rate].map(show_bytes);
                        let text = format!("Has read {bytes} in {files} files, at {rate} a second");
                        self.control
                            .progress
                            .send_replace((Some(text), Some(transfer)));
                    }
                }
                Report::Interrupted(cause) => return Err(CopyFailure::Interrupted(cause)),
                Report::Failed(cause) => return Err(CopyFailure::Failed(cause)),
                other => return Ok(other),
            }
        }
    }

    pub async fn order(&mut self, order: Order) -> Result<Report, CopyFailure> {
        self.process.say(&order).await;
        self.next().await
    }

    /// Waits for a copier that takes no orders.
    pub async fn end(mut self) -> Result<Cut, CopyFailure> {
        match self.next().await? {
            Report::Done(moment) => Ok(cut_at(moment, Duration::ZERO)),
            other => Err(unexpected(other)),
        }
    }

    pub async fn finish(mut self, moment: SystemTime) -> Result<Cut, CopyFailure> {
        self.process.say(&Order::Finish(moment)).await;
        self.end().await
    }

    /// `lender` is the pod's mount that the copier has borrowed.
    pub async fn read(
        mut self,
        cx: &Context,
        copy: &CopySpec,
        lender: Option<&Path>,
    ) -> Result<Cut, VolumeError> {
        if copy.archive.is_some() {
            return Ok(self.end().await?);
        }
        self.next().await?;
        let (moment, paused) = loop {
            self.catch_up(cx, copy).await?;
            fail_point("passes");
            if let Some(found) = self.last_pass(cx, copy).await? {
                break found;
            }
        };
        // A driver's `unmount` may have emptied the folder.
        if lender.is_some_and(|path| {
            pod_mounts(cx, &copy.source.handle)
                .iter()
                .all(|(own, _)| own.target != path)
        }) {
            return Err(CopyFailure::Interrupted(
                "the pod whose mount it shared has ended".to_owned(),
            )
            .into());
        }
        fail_point("last pass");
        self.finish(moment).await?;
        Ok(cut_at(moment, paused))
    }

    async fn catch_up(&mut self, cx: &Context, copy: &CopySpec) -> Result<(), CopyFailure> {
        let mut pace = Pace::default();
        while !writers(cx, &copy.source.handle).is_empty() {
            if copy.max_pause_seconds == 0 {
                return Err(CopyFailure::MayNotPause);
            }
            let began = Instant::now();
            self.order(Order::Pass).await?;
            if pace.has_caught_up(began.elapsed()) {
                break;
            }
        }
        Ok(())
    }

    /// Returns the moment of the copy and the length of the pause, or `None` if a pod has come meanwhile.
    async fn last_pass(
        &mut self,
        cx: &Context,
        copy: &CopySpec,
    ) -> Result<Option<(SystemTime, Duration)>, VolumeError> {
        let lookout = Lookout::begin(cx, copy).await;
        lookout.check_other_nodes(cx).await?;
        let lock = cx.locks.take(&copy.source.handle).await;
        let writers = writers(cx, &copy.source.handle);
        if lookout.has_seen_writer_here() {
            return Ok(None);
        }
        let order = Order::LastPass(writers.iter().map(|own| own.target.clone()).collect());
        let (report, moment, paused) = if writers.is_empty() {
            // This pass may take hours, and must not keep a pod from starting.
            drop(lock);
            let (moment, report) = (SystemTime::now(), self.order(order).await?);
            if lookout.has_seen_writer_here() {
                return Ok(None);
            }
            (report, moment, Duration::ZERO)
        } else if copy.max_pause_seconds == 0 {
            return Err(CopyFailure::MayNotPause.into());
        } else {
            let mut pause = Paused::begin(cx, &writers, copy.max_pause_seconds).await?;
            fail_point("paused");
            let moment = SystemTime::now();
            let report = tokio::select! {
                report = self.order(order) => report?,
                failure = pause.broken() => return Err(failure.into()),
            };
            let paused = pause.end().await?;
            drop(lock);
            (report, moment, paused)
        };
        lookout.check_other_nodes(cx).await?;
        match report {
            Report::Ready => Ok(Some((moment, paused))),
            _ => Err(CopyFailure::NotStill.into()),
        }
    }
}

fn unexpected(report: Report) -> CopyFailure {
    CopyFailure::Ended(COPY, format!("it has said {report:?}"))
}

/// With no leave to pause, a copy waits for the pods to end.
pub async fn wait_for_writers(cx: &Context, copy: &CopySpec, control: &TaskControl) {
    while copy.max_pause_seconds == 0
        && let Some(first) = writers(cx, &copy.source.handle).first()
    {
        control.report(format!(
            "Waits for the pod {} to end, since it can write to the source and {MAX_PAUSE} is 0",
            first.pod.name
        ));
        tokio::time::sleep(WRITER_PERIOD).await;
    }
}
