//! This file remembers recent failures, so that tries and events back off. Only the leader has this memory,
//! and a new leader simply tries at once.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::support::Backoff;

const TRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(120)];
/// The API server keeps an event for an hour, so a lasting problem is repeated sooner than that.
const EVENT_DELAYS: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(30 * 60)];
const REMEMBERED_NODES: usize = 16;

#[derive(Clone)]
pub struct Retry {
    /// When the object first needed work.
    pub since: Instant,
    pub failures: usize,
    /// The last nodes on which a try has failed.
    pub failed_nodes: Vec<String>,
    pub next_try: Instant,
    /// For a claim, that it has had an attempt.
    pub was_tried: bool,
    /// When a paced event may be sent.
    pub turn: Option<Instant>,
    try_backoff: Backoff,
    last_failure: String,
    last_event: Option<(String, Instant, Backoff)>,
    is_used: bool,
}

impl Retry {
    /// A failure stays visible for several plans, and counts once. Returns whether it is new.
    pub fn record_failure(&mut self, id: &str, node: &str, now: Instant) -> bool {
        if self.last_failure == id {
            return false;
        }
        id.clone_into(&mut self.last_failure);
        self.failures += 1;
        self.next_try = now + self.try_backoff.next_delay();
        self.failed_nodes.insert(0, node.to_owned());
        self.failed_nodes.truncate(REMEMBERED_NODES);
        true
    }

    pub fn has_had_event(&self) -> bool {
        self.last_event.is_some()
    }

    /// Returns whether to send an event with this message now, and when to ask again.
    pub fn is_event_due(&mut self, message: &str, now: Instant) -> (bool, Instant) {
        self.last_event.take_if(|(last, ..)| last != message);
        let new = || {
            (
                message.to_owned(),
                now,
                Backoff::new(EVENT_DELAYS[0], EVENT_DELAYS[1]),
            )
        };
        let (_, due, backoff) = self.last_event.get_or_insert_with(new);
        let is_due = *due <= now;
        if is_due {
            *due = now + backoff.next_delay();
        }
        (is_due, *due)
    }
}

/// The state of the claims, attempts, volumes and tasks that one key works on, by their UIDs.
#[derive(Clone, Default)]
pub struct Retries(BTreeMap<String, Retry>);

impl Retries {
    pub fn of(&mut self, uid: &str, now: Instant) -> &mut Retry {
        let retry = self.0.entry(uid.to_owned()).or_insert_with(|| Retry {
            since: now,
            failures: 0,
            failed_nodes: vec![],
            next_try: now,
            was_tried: false,
            turn: None,
            try_backoff: Backoff::new(TRY_DELAYS[0], TRY_DELAYS[1]),
            last_failure: String::new(),
            last_event: None,
            is_used: true,
        });
        retry.is_used = true;
        retry
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the objects that no one has asked about since the last call.
    pub fn forget_unused(&mut self) {
        self.0.retain(|_, retry| std::mem::take(&mut retry.is_used));
    }
}
