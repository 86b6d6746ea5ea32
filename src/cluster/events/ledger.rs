//! Which events have been seen, and which are due to be written. No I/O.

use std::time::{Duration, Instant};

use k8s_openapi::{api::core::v1::ObjectReference, jiff::Timestamp};

use crate::{api::Problem, support::Backoff};

const MOST_SERIES: usize = 512;
/// After this long without a repeat, the next is a new event.
const MEMORY: Duration = Duration::from_secs(600);
/// The first and the longest pause between two writes of one event.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

#[derive(Default)]
pub struct Ledger(Vec<Series>);

/// One event and its repeats.
#[derive(Clone, Debug)]
pub struct Series {
    pub name: String,
    pub kind: &'static str,
    pub object: ObjectReference,
    pub what: Problem,
    pub count: i32,
    pub first: Timestamp,
    pub last: Timestamp,
    written: i32,
    not_before: Instant,
    forget_at: Instant,
    pauses: Backoff,
}

impl Series {
    fn is_owed(&self) -> bool {
        self.written < self.count
    }
}

impl Ledger {
    /// Returns false when there is no room for it.
    pub fn count(
        &mut self,
        kind: &'static str,
        object: ObjectReference,
        what: Problem,
        now: Instant,
    ) -> bool {
        let (last, forget_at) = (Timestamp::now(), now + MEMORY);
        let is_same = |series: &&mut Series| {
            (&series.object.uid, &series.object.name, &series.what) == (&object.uid, &object.name, &what)
        };
        if let Some(series) = self.0.iter_mut().find(is_same) {
            (series.count, series.last, series.forget_at) = (series.count.saturating_add(1), last, forget_at);
            return true;
        }
        if self.0.len() == MOST_SERIES {
            let Some(oldest) = self.0.iter().position(|series| !series.is_owed()) else { return false };
            self.0.remove(oldest);
        }
        let owner = object.name.as_deref().unwrap_or("flexor");
        let owner = owner[..owner.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        self.0.push(Series {
            name: format!("{owner}.{:016x}", fastrand::u64(..)),
            kind,
            object,
            what,
            count: 1,
            first: last,
            last,
            written: 0,
            not_before: now,
            forget_at,
            pauses: Backoff::new(PAUSES[0], PAUSES[1]),
        });
        true
    }

    /// What to write now, or else when to ask again.
    pub fn next(&mut self, now: Instant) -> Result<Series, Option<Instant>> {
        self.0.retain(|series| series.forget_at > now);
        match self.0.iter().filter(|series| series.is_owed()).min_by_key(|series| series.not_before) {
            Some(series) if series.not_before <= now => Ok(series.clone()),
            Some(series) => Err(Some(series.not_before)),
            None => Err(self.0.iter().map(|series| series.forget_at).min()),
        }
    }

    /// A write `is_settled` when it passed, or was refused for good.
    pub fn tried(&mut self, tried: &Series, is_settled: bool, now: Instant) {
        if let Some(series) = self.0.iter_mut().find(|series| series.name == tried.name) {
            series.written = if is_settled { tried.count } else { series.written };
            series.not_before = now + series.pauses.next_delay();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(ledger: &mut Ledger, message: impl ToString, now: Instant) -> bool {
        ledger.count("Normal", ObjectReference::default(), Problem::new("Reason", message), now)
    }

    fn write(ledger: &mut Ledger, now: Instant) -> Option<Series> {
        ledger.next(now).ok().inspect(|series| ledger.tried(series, true, now))
    }

    #[test]
    fn a_storm_is_one_event_with_few_writes_and_the_whole_count() {
        let (mut ledger, began) = (Ledger::default(), Instant::now());
        let mut writes = vec![];
        for tick in 0..40_000 {
            let now = began + tick * Duration::from_millis(10);
            assert!(tick >= 30_000 || count(&mut ledger, "same", now));
            writes.extend(write(&mut ledger, now));
        }
        assert!(writes.len() <= 15 && writes.iter().all(|write| write.name == writes[0].name), "{writes:?}");
        assert_eq!((writes[0].count, writes[writes.len() - 1].count), (1, 30_000));
        assert_eq!(ledger.next(began + 2 * MEMORY).unwrap_err(), None);
    }

    #[test]
    fn a_failed_write_is_tried_again_and_holds_up_no_other() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        assert!(count(&mut ledger, "a", now) && count(&mut ledger, "b", now));
        let failing = ledger.next(now).unwrap();
        ledger.tried(&failing, false, now);
        assert_eq!(write(&mut ledger, now).unwrap().what.message, "b");
        let retry = ledger.next(now).unwrap_err().unwrap();
        assert_eq!(write(&mut ledger, retry).unwrap().name, failing.name);
    }

    #[test]
    fn only_written_events_make_way_for_new_ones() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        assert!((0..MOST_SERIES).all(|number| count(&mut ledger, number, now)));
        assert!(!count(&mut ledger, "new", now));
        write(&mut ledger, now);
        assert!(count(&mut ledger, "new", now));
    }
}
