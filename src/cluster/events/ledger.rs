//! This file counts repeated events and decides when each event is written. It does no I/O.

use std::time::{Duration, Instant};

use flexor_api::Problem;
use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};

use crate::support::Backoff;

const MAX_SERIES: usize = 512;
/// If an event does not repeat for this long, its next occurrence becomes a new event.
const SERIES_TTL: Duration = Duration::from_secs(600);
/// The initial and the maximum delay between two writes of the same event.
const WRITE_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

#[derive(Default)]
pub struct Ledger(Vec<Series>);

/// One event and its repeats.
#[derive(Clone, Debug)]
pub struct Series {
    pub name: String,
    pub kind: &'static str,
    pub object: ObjectReference,
    pub problem: Problem,
    pub count: i32,
    pub first: Timestamp,
    pub last: Timestamp,
    written: i32,
    not_before: Instant,
    forget_at: Instant,
    backoff: Backoff,
}

impl Series {
    fn needs_write(&self) -> bool {
        self.written < self.count
    }
}

impl Ledger {
    /// Counts one occurrence of an event. Returns false if the ledger has no room for the event.
    pub fn count(
        &mut self,
        kind: &'static str,
        object: ObjectReference,
        problem: Problem,
        now: Instant,
    ) -> bool {
        let (last, forget_at) = (Timestamp::now(), now + SERIES_TTL);
        let is_same = |series: &&mut Series| {
            (&series.object.uid, &series.object.name, &series.problem)
                == (&object.uid, &object.name, &problem)
        };
        if let Some(series) = self.0.iter_mut().find(is_same) {
            (series.count, series.last, series.forget_at) =
                (series.count.saturating_add(1), last, forget_at);
            return true;
        }
        if self.0.len() == MAX_SERIES {
            let Some(oldest) = self.0.iter().position(|series| !series.needs_write()) else {
                return false;
            };
            self.0.remove(oldest);
        }
        let owner = object.name.as_deref().unwrap_or("flexor");
        let owner = owner[..owner.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        self.0.push(Series {
            name: format!("{owner}.{:016x}", fastrand::u64(..)),
            kind,
            object,
            problem,
            count: 1,
            first: last,
            last,
            written: 0,
            not_before: now,
            forget_at,
            backoff: Backoff::new(WRITE_DELAYS[0], WRITE_DELAYS[1]),
        });
        true
    }

    /// Returns the event to write now. If none is due, the error holds the time to call again.
    pub fn next(&mut self, now: Instant) -> Result<Series, Option<Instant>> {
        self.0.retain(|series| series.forget_at > now);
        match self
            .0
            .iter()
            .filter(|series| series.needs_write())
            .min_by_key(|series| series.not_before)
        {
            Some(series) if series.not_before <= now => Ok(series.clone()),
            Some(series) => Err(Some(series.not_before)),
            None => Err(self.0.iter().map(|series| series.forget_at).min()),
        }
    }

    /// Records an attempt to write an event. `is_final` is true if the write succeeded or was
    /// rejected permanently.
    pub fn record_write(&mut self, attempted: &Series, is_final: bool, now: Instant) {
        if let Some(series) = self
            .0
            .iter_mut()
            .find(|series| series.name == attempted.name)
        {
            series.written = if is_final {
                attempted.count
            } else {
                series.written
            };
            series.not_before = now + series.backoff.next_delay();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(ledger: &mut Ledger, message: impl ToString, now: Instant) -> bool {
        ledger.count(
            "Normal",
            ObjectReference::default(),
            Problem::new("Reason", message),
            now,
        )
    }

    fn write(ledger: &mut Ledger, now: Instant) -> Option<Series> {
        ledger
            .next(now)
            .ok()
            .inspect(|series| ledger.record_write(series, true, now))
    }

    #[test]
    fn many_repeats_become_one_event_with_few_writes_and_the_full_count() {
        let (mut ledger, began) = (Ledger::default(), Instant::now());
        let mut writes = vec![];
        for tick in 0..40_000 {
            let now = began + tick * Duration::from_millis(10);
            assert!(tick >= 30_000 || count(&mut ledger, "same", now));
            writes.extend(write(&mut ledger, now));
        }
        assert!(
            writes.len() <= 15 && writes.iter().all(|write| write.name == writes[0].name),
            "{writes:?}"
        );
        assert_eq!(
            (writes[0].count, writes[writes.len() - 1].count),
            (1, 30_000)
        );
        assert_eq!(ledger.next(began + 2 * SERIES_TTL).unwrap_err(), None);
    }

    #[test]
    fn a_failed_write_is_retried_and_does_not_block_other_events() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        assert!(count(&mut ledger, "a", now) && count(&mut ledger, "b", now));
        let failing = ledger.next(now).unwrap();
        ledger.record_write(&failing, false, now);
        assert_eq!(write(&mut ledger, now).unwrap().problem.message, "b");
        let retry = ledger.next(now).unwrap_err().unwrap();
        assert_eq!(write(&mut ledger, retry).unwrap().name, failing.name);
    }

    #[test]
    fn only_written_events_are_evicted_for_new_ones() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        assert!((0..MAX_SERIES).all(|number| count(&mut ledger, number, now)));
        assert!(!count(&mut ledger, "new", now));
        write(&mut ledger, now);
        assert!(count(&mut ledger, "new", now));
    }
}
