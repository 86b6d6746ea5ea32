//! Tracks the current state of a volume's sources, and keeps the last good files of each source.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::FutureExt;

use super::{
    error::ProjectionError,
    payload::Payload,
    projector::Projector,
    sources::{Input, Source, SourceError},
};
use crate::{
    cluster::pod::Pod,
    support::sha256_hex,
    volumes::budget::{Budget, Charge, Need, PER_ENTRY},
    volumes::feed::{Cause, Content, Entries, Feed, FeedState, Followed},
};

/// A failure is reported only after this delay. Shorter failures are routine: the API server
/// restarts, or the node authorizer is catching up.
const FAILURE_REPORT_DELAY: Duration = Duration::from_secs(10);
/// The memory of a source without its files: its slot and, for a token, a task.
const SOURCE_MEMORY: u64 = 4 << 10;

pub struct Inputs {
    slots: Vec<Slot>,
    /// The time at which this pod applies the edits that `spreadSeconds` delays.
    spread_until: Option<Instant>,
    size_cap: u64,
    lacks_memory: bool,
    _charge: Charge,
}

struct Slot {
    source: Box<dyn Source>,
    /// How many files the pod's spec lists for the source.
    items: usize,
    feed: Option<Feed>,
    /// The content that was last used to build `files`.
    applied: Content,
    files: Option<Payload>,
    /// The resourceVersion that `files` were made from, or 0.
    version: u64,
    followed: Option<Arc<Followed>>,
    charge: Charge,
}

pub struct Gathered {
    /// `None` until every source has produced its files at least once.
    pub payload: Option<Payload>,
    /// The errors, each with the index of its source.
    pub errors: Vec<(usize, SourceError)>,
    /// When to gather again even if nothing changes, because a delayed edit or failure is due.
    pub due: Option<Instant>,
    /// The arrival time of the oldest change that this call applied.
    pub received_at: Option<Instant>,
}

impl Inputs {
    /// If the volume is already mounted, `adopted` has the files that it holds.
    pub fn new(
        projector: &Projector,
        budget: &Budget,
        sources: Vec<Box<dyn Source>>,
        adopted: Option<&Payload>,
    ) -> Result<Self, ProjectionError> {
        let need = Need::at_start(adopted.is_some());
        let mut charge = budget.empty_charge();
        charge.try_set(
            sources
                .iter()
                .map(|source| SOURCE_MEMORY + source.item_costs().iter().sum::<u64>())
                .sum(),
            need,
        )?;
        let slot = |(index, source): (usize, Box<dyn Source>)| {
            let own = |all: &Payload| {
                all.clone()
                    .into_iter()
                    .filter(|(_, file)| file.source == index)
                    .collect()
            };
            let files: Option<Payload> = adopted.map(own);
            let feed = source.feed(&projector.feeds, files.as_ref())?;
            let mut charge = budget.empty_charge();
            charge.set(files.as_ref().map_or(0, |files| cost(&*source, files)));
            let followed = source.object().zip(feed.as_ref()).map(|(object, feed)| {
                Arc::new(Followed {
                    object,
                    known: feed.known.clone(),
                    written: 0.into(),
                })
            });
            Ok(Slot {
                version: 0,
                followed,
                items: source.item_costs().len(),
                source,
                feed,
                applied: Content::Unknown,
                files,
                charge,
            })
        };
        Ok(Self {
            slots: sources
                .into_iter()
                .enumerate()
                .map(slot)
                .collect::<Result<_, ProjectionError>>()?,
            spread_until: None,
            size_cap: projector.size_cap,
            lacks_memory: false,
            _charge: charge,
        })
    }

    pub fn followed(&self) -> Vec<Weak<Followed>> {
        let all = self.slots.iter().flat_map(|slot| &slot.followed);
        all.map(Arc::downgrade).collect()
    }

    /// Notes that the volume has the files of the last [`Self::gather`].
    pub fn mark_written(&self) {
        for slot in &self.slots {
            if let Some(followed) = &slot.followed {
                followed.written.store(slot.version, Ordering::Relaxed);
            }
        }
    }

    pub fn is_confidential(&self, source: usize) -> bool {
        self.slots
            .get(source)
            .is_none_or(|slot| slot.source.is_confidential())
    }

    pub fn are_all_received(&self) -> bool {
        self.slots
            .iter()
            .all(|slot| slot.applied != Content::Unknown)
    }

    /// Returns true if the API server has not yet answered for at least one source.
    pub fn has_unknown_content(&self) -> bool {
        self.slots
            .iter()
            .flat_map(|slot| &slot.feed)
            .any(|feed| feed.known.borrow().content == Content::Unknown)
    }

    /// How many files or keys the next [`Self::gather`] has to go through.
    pub fn entries(&self) -> usize {
        let keys = |feed: &Feed| match &feed.known.borrow().content {
            Content::Present(entries) => entries.len(),
            _ => 0,
        };
        self.slots
            .iter()
            .map(|slot| slot.items + slot.feed.as_ref().map_or(0, keys))
            .sum()
    }

    /// Returns what the first source without files is still waiting for.
    pub fn awaited(&self) -> Option<SourceError> {
        let slot = self.slots.iter().find(|slot| slot.files.is_none())?;
        let failure = slot
            .feed
            .as_ref()
            .and_then(|feed| feed.known.borrow().failure.clone());
        let no_response = || Cause::Unreadable("the API server has not answered".to_owned());
        Some(slot.error(failure.map_or_else(no_response, |(cause, _)| cause)))
    }

    /// Merges the files of all sources. If two have the same path, the later source wins. Edits are
    /// applied after a delay of at most `spread`.
    pub fn gather(&mut self, pod: &Pod, spread: Duration) -> Gathered {
        let latest: Vec<FeedState> = self.slots.iter_mut().map(Slot::latest).collect();
        let is_delaying = self.delay_edits(&latest, pod, spread);
        let mut gathered = Gathered {
            payload: Some(Payload::new()),
            errors: vec![],
            due: self.spread_until,
            received_at: None,
        };
        for (index, (slot, known)) in self.slots.iter_mut().zip(latest).enumerate() {
            let is_held = is_delaying && slot.source.staggers_updates();
            let is_behind = slot.applied != known.content;
            if is_behind && !is_held {
                gathered.received_at = gathered
                    .received_at
                    .into_iter()
                    .chain(known.received_at)
                    .min();
                slot.applied = known.content;
            }
            match (slot.update_files(index, pod, self.size_cap), known.failure) {
                (Err(error), _) => gathered.errors.push((index, error)),
                (Ok(()), failure) => {
                    if !(is_behind && is_held) {
                        slot.version = known.last_seen;
                    }
                    match failure.map(|(cause, since)| (cause, since + FAILURE_REPORT_DELAY)) {
                        Some((_, due)) if due > Instant::now() => {
                            gathered.due = gathered.due.into_iter().chain([due]).min()
                        }
                        Some((cause, _)) => gathered.errors.push((index, slot.error(cause))),
                        None => {}
                    }
                }
            }
            gathered.payload =
                gathered
                    .payload
                    .zip(slot.files.clone())
                    .map(|(mut all, mut own)| {
                        all.append(&mut own);
                        all
                    });
        }
        self.lacks_memory = gathered
            .errors
            .iter()
            .any(|(_, error)| matches!(error, SourceError::Memory(_)));
        gathered
    }

    pub fn lacks_memory(&self) -> bool {
        self.lacks_memory
    }

    fn delay_edits(&mut self, latest: &[FeedState], pod: &Pod, spread: Duration) -> bool {
        let is_edit = |(slot, known): &(&Slot, &FeedState)| {
            slot.source.staggers_updates() && slot.applied != known.content
        };
        if !spread.is_zero() && self.spread_until.is_none() {
            let edit = self.slots.iter().zip(latest).find(is_edit);
            self.spread_until = edit.map(|(_, known)| {
                Instant::now() + spread.mul_f64(spread_fraction(&pod.id().uid, &known.version))
            });
        }
        self.spread_until
            .take_if(|moment| *moment <= Instant::now());
        self.spread_until.is_some()
    }

    pub async fn changed(&mut self) {
        let feeds = self.slots.iter_mut().filter_map(|slot| slot.feed.as_mut());
        // A feed's task runs for as long as the feed exists, so `changed` cannot fail.
        let changes = feeds.map(|feed| feed.known.changed().map(drop).boxed());
        futures::future::select_all(changes.chain([std::future::pending().boxed()])).await;
    }
}

impl Slot {
    /// Rebuilds the source's files. The last good files stay after an error, and while the content
    /// is unknown.
    fn update_files(&mut self, index: usize, pod: &Pod, size_cap: u64) -> Result<(), SourceError> {
        let entries = match &self.applied {
            Content::Unknown => return Ok(()),
            Content::Present(entries) => entries,
            Content::Missing if self.source.is_optional() => &Entries::new(),
            Content::Missing => return Err(SourceError::Missing(self.source.describe())),
        };
        let files = self.source.files(&Input {
            entries,
            pod,
            size_cap,
            index,
        })?;
        self.charge.try_resize(cost(&*self.source, &files))?;
        self.files = Some(files);
        Ok(())
    }

    fn error(&self, cause: Cause) -> SourceError {
        match cause {
            Cause::Unreadable(cause) => SourceError::Unreadable {
                object: self.source.describe(),
                cause,
            },
            Cause::Memory(error) => error.into(),
        }
    }

    fn latest(&mut self) -> FeedState {
        match &mut self.feed {
            Some(feed) => feed.known.borrow_and_update().clone(),
            None => FeedState {
                content: Content::Present(Default::default()),
                ..FeedState::default()
            },
        }
    }
}

/// The memory that a source's files take.
fn cost(source: &dyn Source, files: &Payload) -> u64 {
    // A path is held by the source, by the written payload and by the kernel.
    let bytes = files.iter().map(|(path, file)| {
        3 * path.as_str().len()
            + if source.shares_content() {
                0
            } else {
                file.content.len()
            }
    });
    bytes.map(|bytes| PER_ENTRY + bytes as u64).sum()
}

/// Returns a fraction that is random across pods and edits, but the same for all volumes of one
/// pod.
fn spread_fraction(pod_uid: &str, version: &str) -> f64 {
    f64::from(
        u32::from_str_radix(&sha256_hex(format!("{pod_uid}/{version}"))[..8], 16).unwrap_or(0),
    ) / f64::from(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_spread_evenly_and_in_a_new_order_for_each_edit() {
        let tenths = |version| {
            (0..1000)
                .map(move |pod| (spread_fraction(&format!("pod-{pod}"), version) * 10.0) as usize)
        };
        for tenth in 0..10 {
            assert!((60..140).contains(&tenths("7").filter(|own| *own == tenth).count()));
        }
        assert!(tenths("7").zip(tenths("8")).filter(|(a, b)| a == b).count() < 140);
    }
}
