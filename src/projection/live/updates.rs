//! The task that keeps a mounted volume current.

use std::time::{Duration, Instant};

use super::{Composed, LiveVolume, Problems, SMALL_PAYLOAD, SMALL_POD, cost};
use crate::{
    projection::{
        ProjectionError,
        memory::Need,
        payload::{self, Payload},
        signal::Pending,
    },
    support::metrics,
};

const FEW_ENTRIES: usize = 256;
/// Old generations make way within this, so a shorter lack of memory is no news.
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);

impl LiveVolume {
    pub(super) async fn follow(mut self) {
        loop {
            let due = self.work(Self::refresh).await;
            self.wait(due).await;
        }
    }

    pub(super) async fn work<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let is_heavy = self.attributes.render.is_some()
            || self.inputs.entries() > FEW_ENTRIES
            || self.pod.borrow().size as u64 > SMALL_POD
            || payload::size(self.writer.written()) > SMALL_PAYLOAD;
        let (projector, namespace) = (self.projector.clone(), self.id.namespace.clone());
        projector.work(&namespace, is_heavy, || work(self)).await
    }

    /// Returns the moments at which there is more to do.
    fn refresh(&mut self) -> [Option<Instant>; 3] {
        let began = Instant::now();
        self.writer.sweep();
        let Composed { payload, mut problems, due, heard } = self.compose(self.attributes.spread);
        // The delay that spreadSeconds asks for is no latency.
        let heard = heard.filter(|_| self.attributes.spread.is_zero()).unwrap_or(began);
        let retry = payload.and_then(|payload| self.show(payload, heard, &mut problems));
        self.is_pending_early &= !self.inputs.are_heard();
        if self.writer.is_whole() && !self.is_pending_early {
            self.signal();
        }
        let is_stale = !problems.is_empty() || self.inputs.are_unknown();
        if std::mem::replace(&mut self.is_stale, is_stale) != is_stale {
            self.projector.troubles.set_ailing(&self.target, is_stale);
        }
        self.report(problems, "keeps its last good files");
        let sweep = self.writer.sweep();
        let reserved = self.writer.reserved_for(payload::memory(self.writer.written()));
        // A volume that the first release mounted has no reserve yet, and there may be no room for one.
        if self
            .charge
            .try_set(cost(&self.attributes, self.writer.memory().max(reserved)), Need::Growth)
            .is_err()
        {
            self.charge.raise_to(cost(&self.attributes, self.writer.memory()));
        }
        [due, retry, sweep]
    }

    /// Returns when to try again, if the volume does not show the payload yet.
    fn show(&mut self, payload: Payload, heard: Instant, problems: &mut Problems) -> Option<Instant> {
        if self.writer.is_up_to_date(&payload) {
            self.writer.share(payload);
            self.behind_since = None;
            return None;
        }
        // After a restart, the first write may only mend links.
        let is_change = *self.writer.written() != payload;
        let since = *self.behind_since.get_or_insert(heard);
        if self.writer.is_crowded() {
            return self.writer.next_sweep();
        }
        let room = if is_change { self.make_room_for(&payload) } else { Ok(()) };
        match room.and_then(|()| self.write(payload)) {
            Ok(()) => {
                if is_change {
                    metrics::UPDATE_DURATIONS.observe(since.elapsed().as_secs_f64());
                }
                self.behind_since = None;
                self.write_backoff.reset();
                return None;
            }
            Err(ProjectionError::Memory(_)) if since.elapsed() < MEMORY_PATIENCE => {}
            Err(error) => _ = problems.insert(error.reason().to_owned(), error),
        }
        Some(Instant::now() + self.write_backoff.next_delay())
    }

    fn write(&mut self, payload: Payload) -> Result<(), ProjectionError> {
        let owed = self.pending.clone();
        let before =
            self.attributes.signal.map(|_| self.writer.written().clone()).filter(|before| *before != payload);
        if before.is_some() {
            self.pending = Pending { containers: self.plan.signalled.clone(), changed: None };
            self.is_pending_early = false;
            self.note_pending();
        }
        let outcome = match payload::size(&payload) > SMALL_PAYLOAD {
            true => tokio::task::block_in_place(|| self.writer.write(payload)),
            false => self.writer.write(payload),
        };
        if before.as_ref() == Some(self.writer.written()) {
            self.pending = owed;
            self.note_pending();
        }
        Ok(outcome?)
    }

    fn signal(&mut self) {
        if let Some(signal) = self.attributes.signal.filter(|_| !self.pending.containers.is_empty()) {
            let pod = self.pod.borrow().clone();
            tokio::task::block_in_place(|| {
                self.pending.deliver(signal, &pod, &self.name, &self.projector.events)
            });
            self.note_pending();
        }
    }

    fn note_pending(&self) {
        if let Err(error) = self.writer.set_note(&serde_json::to_vec(&self.pending).unwrap_or_default()) {
            tracing::warn!(%error, "a pending signal would not survive a crash");
        }
    }
}
