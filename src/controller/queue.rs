//! The queue decides which key is planned next. It does no I/O.
//!
//! A key is planned when an object names it, when something that its last plan read has changed, or when that plan
//! asked for it. It never runs twice at once, and after a failed write it rests, whatever changes.

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    time::{Duration, Instant},
};

use super::{
    cache::{Change, Kind, Reads, Topic},
    keys::{Job, Key},
};
use crate::support::Backoff;

pub const FAILURE_DELAYS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(20)];
/// The longest delay after a conflict, which only means that the cache was behind.
pub const CONFLICT_DELAY: Duration = Duration::from_secs(1);
/// A plan that looks at more objects than this rests for each further one. It then handles more changes at once, and
/// cannot take all of the processor, however large the cluster is.
const FREE_LOOKS: u32 = 200;
const REST_PER_LOOK: Duration = Duration::from_micros(20);

pub struct Outcome<M> {
    pub reads: Reads,
    /// The longest that the key should rest, if a write has failed.
    pub failure: Option<Duration>,
    /// When to plan again, even if nothing changes.
    pub due: Option<Instant>,
    /// What the next plan gets from this one.
    pub memory: Option<M>,
}

struct Entry<M> {
    topics: Box<[Topic]>,
    kinds: Kind,
    /// Its place in the queue, if it has been woken.
    turn: Option<u64>,
    /// Most keys are settled, and have none.
    unsettled: Option<Box<Unsettled<M>>>,
}

struct Unsettled<M> {
    memory: Option<M>,
    backoff: Option<Backoff>,
    rests_until: Option<Instant>,
    due: Option<Instant>,
}

impl<M> Entry<M> {
    fn timer(&self) -> Option<Instant> {
        (self.unsettled.as_ref()).and_then(|own| own.rests_until.or(own.due))
    }

    fn is_resting(&self) -> bool {
        (self.unsettled.as_ref()).is_some_and(|own| own.rests_until.is_some())
    }

    fn has_read(&self, change: &Change) -> bool {
        self.kinds & change.listed != 0
            || (change.topics.iter()).any(|topic| self.topics.binary_search(topic).is_ok())
    }
}

pub struct Queue<M> {
    entries: HashMap<Rc<Key>, Entry<M>>,
    readers: BTreeSet<(Topic, Rc<Key>)>,
    ready: BTreeSet<(u64, Rc<Key>)>,
    timers: BTreeSet<(Instant, Rc<Key>)>,
    /// The keys that run now, each with the changes since it began. What it reads is known only when it ends.
    running: HashMap<Rc<Key>, Vec<Rc<Change>>>,
    turn: u64,
    /// The last turn that each lane was given.
    lanes: HashMap<Option<Topic>, u64>,
}

impl<M> Queue<M> {
    pub fn new() -> Self {
        Self {
            entries: HashMap::new(),
            readers: BTreeSet::new(),
            ready: BTreeSet::new(),
            timers: BTreeSet::new(),
            running: HashMap::new(),
            turn: 0,
            lanes: HashMap::new(),
        }
    }

    pub fn note(&mut self, mut change: Change) {
        let (named, lowest) = (std::mem::take(&mut change.keys), Rc::<Key>::default());
        let mut woken = vec![];
        for &topic in &change.topics {
            let readers = self.readers.range((topic, lowest.clone())..);
            woken.extend(readers.map_while(|(own, key)| (*own == topic).then(|| key.clone())));
        }
        if change.listed != 0 {
            let readers = self.entries.iter().filter(|(_, own)| own.has_read(&change));
            woken.extend(readers.map(|(key, _)| key.clone()));
        }
        for key in named.into_iter().map(Rc::new).chain(woken) {
            self.wake(key, change.lane);
        }
        let change = Rc::new(change);
        (self.running.values_mut()).for_each(|missed| missed.push(change.clone()));
    }

    fn wake(&mut self, key: Rc<Key>, lane: Option<Topic>) {
        let entry = self.entries.entry(key);
        let key = entry.key().clone();
        let entry = entry.or_insert_with(|| Entry {
            topics: [].into(),
            kinds: 0,
            turn: None,
            unsettled: None,
        });
        // The fleet reads all nodes, and must not wait for every volume that a node has woken.
        let lane = lane.filter(|_| key.job != Job::Fleet);
        let last = self.lanes.entry(lane).or_default();
        let turn = self.turn.max(*last) + 1;
        if entry.turn.is_some_and(|own| own <= turn) {
            return;
        }
        *last = turn;
        if let Some(later) = entry.turn.replace(turn) {
            self.ready.remove(&(later, key.clone()));
        }
        if !entry.is_resting() && !self.running.contains_key(&key) {
            self.ready.insert((turn, key));
        }
    }

    /// Returns the next key to run, with its memory.
    pub fn start(&mut self, now: Instant) -> Option<(Rc<Key>, Option<M>)> {
        while self.next_due().is_some_and(|due| due <= now) {
            let (_, key) = self.timers.pop_first()?;
            let unsettled = self.entries.get_mut(&key)?.unsettled.as_mut()?;
            if unsettled.rests_until.take().is_none() {
                unsettled.due = None;
                self.wake(key.clone(), Some(Topic::whole(0)));
            }
            self.schedule(key);
        }
        let Some((turn, key)) = self.ready.pop_first() else {
            self.lanes.clear();
            return None;
        };
        let entry = self.entries.get_mut(&key)?;
        (self.turn, entry.turn) = (self.turn.max(turn), None);
        if let Some(timer) = entry.timer() {
            self.timers.remove(&(timer, key.clone()));
        }
        let memory = entry.unsettled.as_mut().and_then(|own| own.memory.take());
        self.running.insert(key.clone(), vec![]);
        Some((key, memory))
    }

    pub fn finish(&mut self, key: Rc<Key>, outcome: Outcome<M>, now: Instant) {
        let (
            Outcome {
                mut reads,
                failure,
                due,
                memory,
            },
            Some(entry),
        ) = (outcome, self.entries.get_mut(&key))
        else {
            return;
        };
        // Its objects have gone. A new one will name the key again.
        if !reads.has_found_any && !reads.is_stale {
            reads = Reads::default();
        }
        reads.topics.sort();
        reads.topics.dedup();
        for topic in entry
            .topics
            .iter()
            .filter(|old| reads.topics.binary_search(old).is_err())
        {
            self.readers.remove(&(*topic, key.clone()));
        }
        let new = (reads.topics.iter()).filter(|new| entry.topics.binary_search(new).is_err());
        self.readers.extend(new.map(|topic| (*topic, key.clone())));
        (entry.topics, entry.kinds) = (reads.topics.into(), reads.kinds);

        let has_failed = failure.is_some();
        let earlier = entry.unsettled.take().and_then(|own| own.backoff);
        let mut backoff = has_failed
            .then(|| earlier.unwrap_or(Backoff::new(FAILURE_DELAYS[0], FAILURE_DELAYS[1])));
        let rest = (backoff.as_mut().map(Backoff::next_delay).min(failure)).max(
            reads
                .looks
                .checked_sub(FREE_LOOKS)
                .map(|looks| REST_PER_LOOK * looks),
        );
        let due = has_failed.then_some(now).or(due);
        if memory.is_some() || rest.is_some() || due.is_some() {
            let rests_until = rest.map(|rest| now + rest);
            entry.unsettled = Some(Box::new(Unsettled {
                memory,
                backoff,
                rests_until,
                due,
            }));
        }
        let missed = self.running.remove(&key).unwrap_or_default();
        if let Some(lane) = missed
            .iter()
            .find(|own| entry.has_read(own))
            .map(|own| own.lane)
        {
            self.wake(key.clone(), lane);
        } else if entry.kinds == 0 && entry.turn.is_none() && entry.timer().is_none() {
            self.entries.remove(&key);
        }
        self.schedule(key);
    }

    fn schedule(&mut self, key: Rc<Key>) {
        if let Some(entry) = self.entries.get(&key) {
            self.timers
                .extend(entry.timer().map(|timer| (timer, key.clone())));
            self.ready.extend(
                entry
                    .turn
                    .filter(|_| !entry.is_resting())
                    .map(|turn| (turn, key)),
            );
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(names: &[&str], lane: &str) -> Change {
        Change {
            keys: names.iter().map(|name| Job::Attach.key(name)).collect(),
            lane: Some(Topic::object(1, lane)),
            ..Change::default()
        }
    }

    fn changed(object: &str) -> Change {
        Change {
            topics: vec![Topic::object(1, object)],
            ..Change::default()
        }
    }

    fn having_read(object: &str, has_failed: bool) -> Outcome<()> {
        let reads = Reads {
            topics: vec![Topic::object(1, object)],
            kinds: 1,
            has_found_any: true,
            ..Reads::default()
        };
        Outcome {
            reads,
            failure: has_failed.then_some(FAILURE_DELAYS[1]),
            due: None,
            memory: None,
        }
    }

    /// Runs the keys that are ready. Each reads the object of its own name, and the one named `bad` fails.
    fn run(queue: &mut Queue<()>, now: Instant) -> String {
        let mut names = vec![];
        while let Some((key, _)) = queue.start(now) {
            names.push(key.name.clone());
            queue.finish(
                key.clone(),
                having_read(&key.name, &*key.name == "bad"),
                now,
            );
        }
        names.join(" ")
    }

    #[test]
    fn a_change_wakes_only_its_readers_and_does_not_skip_a_backoff() {
        let (mut queue, now) = (Queue::new(), Instant::now());
        queue.note(named(&["bad", "one", "two"], ""));
        assert_eq!(run(&mut queue, now), "bad one two");
        ["bad", "two", "other"]
            .iter()
            .for_each(|name| queue.note(changed(name)));
        assert_eq!(run(&mut queue, now), "two");
        let mut last = now;
        for _ in 0..12 {
            last = queue.next_due().unwrap();
            assert_eq!(run(&mut queue, last), "bad");
        }
        assert!(queue.next_due().unwrap() - last > FAILURE_DELAYS[1] / 2);
        queue.note(Change {
            listed: 1,
            ..Change::default()
        });
        assert_eq!(run(&mut queue, last).len(), "one two".len());
    }

    #[test]
    fn a_change_during_a_run_is_not_missed_and_the_key_does_not_run_twice_at_once() {
        let (mut queue, now) = (Queue::new(), Instant::now());
        for change in [changed("one"), named(&["one"], "")] {
            queue.note(named(&["one"], ""));
            let (key, _) = queue.start(now).unwrap();
            queue.note(change);
            assert!(queue.start(now).is_none());
            queue.finish(key, having_read("one", false), now);
            assert_eq!(run(&mut queue, now), "one");
        }
    }

    #[test]
    fn a_flood_in_one_lane_does_not_hold_up_another() {
        let (mut queue, now) = (Queue::new(), Instant::now());
        queue.note(named(&["a", "b", "c", "d"], "detach"));
        queue.note(named(&["x", "d"], "attach"));
        assert_eq!(run(&mut queue, now), "a x b d c");
    }

    #[test]
    fn a_key_whose_objects_have_gone_is_forgotten() {
        let (mut queue, now) = (Queue::new(), Instant::now());
        queue.note(named(&["one"], ""));
        run(&mut queue, now);
        queue.note(changed("one"));
        let ((key, _), mut outcome) = (queue.start(now).unwrap(), having_read("one", false));
        outcome.reads.has_found_any = false;
        queue.finish(key, outcome, now);
        assert!(queue.entries.is_empty() && queue.readers.is_empty());
    }
}
