//! Runs the task that keeps a mounted volume up to date.

use std::time::{Duration, Instant};

use super::{Composed, LiveVolume, Problems, SMALL_PAYLOAD, SMALL_POD, cost};
use crate::{
    telemetry::metrics,
    volumes::{
        budget::Need,
        live::{
            error::ProjectionError,
            payload::{self, Payload},
            signal::Pending,
        },
    },
};

const FEW_ENTRIES: usize = 256;
/// Old generations are removed within this time, so a shorter lack of memory is not reported.
const MEMORY_REPORT_DELAY: Duration = Duration::from_secs(10);

impl LiveVolume {
    pub async fn run_updates(mut self) {
        let table = &self.projector.cx.table;
        table.with_mount(&self.target, |row| row.followed = self.inputs.followed());
        loop {
            let due = self.work(Self::refresh).await;
            self.wait(due).await;
        }
    }

    pub async fn work<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let is_heavy = self.attributes.render.is_some()
            || self.inputs.entries() > FEW_ENTRIES
            || self.pod.borrow().size as u64 > SMALL_POD
            || payload::size(self.writer.written()) > SMALL_PAYLOAD;
        let (projector, namespace) = (self.projector.clone(), self.id.namespace.clone());
        projector.work(&namespace, is_heavy, || work(self)).await
    }

    /// Updates the volume once. Returns the times at which this has to run again.
    fn refresh(&mut self) -> [Option<Instant>; 3] {
        let began = Instant::now();
        self.writer.sweep();
        let Composed {
            payload,
            mut problems,
            due,
            received_at,
        } = self.compose(self.attributes.spread);
        // The delay that `spreadSeconds` asks for does not count as update latency.
        let received_at = received_at
            .filter(|_| self.attributes.spread.is_zero())
            .unwrap_or(began);
        let is_whole = payload.is_some()
            && (problems.values()).all(|problem| matches!(problem, ProjectionError::Source(_)));
        let retry =
            payload.and_then(|payload| self.apply_payload(payload, received_at, &mut problems));
        if is_whole && self.behind_since.is_none() {
            self.inputs.mark_written();
        }
        self.is_signal_deferred &= !self.inputs.are_all_received();
        if self.writer.is_complete() && !self.is_signal_deferred {
            self.signal();
        }
        let is_stale = !problems.is_empty() || self.inputs.has_unknown_content();
        if std::mem::replace(&mut self.is_stale, is_stale) != is_stale {
            self.projector
                .cx
                .table
                .set_unhealthy(&self.target, is_stale);
        }
        self.report(problems, "keeps its last good files");
        let sweep = self.writer.sweep();
        let reserved = self
            .writer
            .reserved_for(payload::memory(self.writer.written()));
        // A volume that Flexor's first release mounted has no reserved memory yet, and the budget
        // may have no room for it.
        if self
            .charge
            .try_set(
                cost(&self.attributes, self.writer.memory().max(reserved)),
                Need::Growth,
            )
            .is_err()
        {
            self.charge
                .raise_to(cost(&self.attributes, self.writer.memory()));
        }
        [due, retry, sweep]
    }

    /// Writes the payload if necessary. Returns when to try again, if it could not be written yet.
    fn apply_payload(
        &mut self,
        payload: Payload,
        received_at: Instant,
        problems: &mut Problems,
    ) -> Option<Instant> {
        if self.writer.is_up_to_date(&payload) {
            self.writer.share(payload);
            self.behind_since = None;
            return None;
        }
        // After a restart, the first write may change no content and only repair links.
        let is_change = *self.writer.written() != payload;
        let since = *self.behind_since.get_or_insert(received_at);
        if self.writer.has_too_many_retired() {
            return self.writer.next_sweep();
        }
        let room = if is_change {
            self.make_room_for(&payload)
        } else {
            Ok(())
        };
        match room.and_then(|()| self.write(payload)) {
            Ok(()) => {
                if is_change {
                    metrics::UPDATE_DURATIONS.observe(since.elapsed().as_secs_f64());
                }
                self.behind_since = None;
                self.write_backoff.reset();
                return None;
            }
            Err(ProjectionError::Memory(_)) if since.elapsed() < MEMORY_REPORT_DELAY => {}
            Err(error) => _ = problems.insert(error.reason().to_owned(), error),
        }
        Some(Instant::now() + self.write_backoff.next_delay())
    }

    fn write(&mut self, payload: Payload) -> Result<(), ProjectionError> {
        let previous_pending = self.pending.clone();
        let before = self
            .attributes
            .signal
            .map(|_| self.writer.written().clone())
            .filter(|before| *before != payload);
        if before.is_some() {
            self.pending = Pending {
                containers: self.plan.signalled.clone(),
                changed: None,
            };
            self.is_signal_deferred = false;
            self.save_pending();
        }
        let outcome = match payload::size(&payload) > SMALL_PAYLOAD {
            true => tokio::task::block_in_place(|| self.writer.write(payload)),
            false => self.writer.write(payload),
        };
        if before.as_ref() == Some(self.writer.written()) {
            self.pending = previous_pending;
            self.save_pending();
        }
        Ok(outcome?)
    }

    fn signal(&mut self) {
        if let Some(signal) = self
            .attributes
            .signal
            .filter(|_| !self.pending.containers.is_empty())
        {
            let pod = self.pod.borrow().clone();
            tokio::task::block_in_place(|| {
                self.pending
                    .deliver(signal, &pod, &self.name, &self.projector.cx.events)
            });
            self.save_pending();
        }
    }

    fn save_pending(&self) {
        if let Err(error) = self
            .writer
            .set_note(&serde_json::to_vec(&self.pending).unwrap_or_default())
        {
            tracing::warn!(%error, "a pending signal would not survive a crash");
        }
    }
}
