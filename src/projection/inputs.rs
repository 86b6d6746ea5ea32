//! A volume's sources as they stand, each with its last good files.

use std::time::{Duration, Instant};

use futures::FutureExt;

use super::{
    ProjectionError, Projector,
    feed::{Cause, Content, Feed, Known},
    memory::{Budget, Charge, Need},
    payload::Payload,
    plan::PlanError,
    source::{Kind, Source, SourceError},
};
use crate::{cluster::pod::Pod, support::sha256_hex};

/// A failure that passes sooner is routine: a restart of the API server, or the node authorizer catching up.
const FAILURE_PATIENCE: Duration = Duration::from_secs(10);
/// What a source takes before it gives any file: its slot, and for a token a task.
const SOURCE_MEMORY: u64 = 4 << 10;

pub struct Inputs {
    slots: Vec<Slot>,
    /// When this pod takes the edits that are waiting.
    spread_until: Option<Instant>,
    size_cap: u64,
    lacks_memory: bool,
    _charge: Charge,
}

struct Slot {
    source: Source,
    feed: Option<Feed>,
    /// The content that `files` or `error` came from.
    taken: Content,
    files: Option<Payload>,
    charge: Charge,
}

pub struct Gathered {
    /// `None` while some source has never given its files.
    pub payload: Option<Payload>,
    /// Each with its source's index.
    pub errors: Vec<(usize, SourceError)>,
    /// When there will be more to say without any further change.
    pub due: Option<Instant>,
    /// When the oldest of the changes that were taken just now arrived.
    pub heard: Option<Instant>,
}

impl Inputs {
    /// `adopted` is what the volume holds already, if it is mounted.
    pub fn new(
        projector: &Projector,
        budget: &Budget,
        sources: Vec<Source>,
        adopted: Option<&Payload>,
    ) -> Result<Self, ProjectionError> {
        let need = if adopted.is_some() { Need::Swap } else { Need::Growth };
        let mut charge = budget.empty_charge();
        charge.try_set(sources.iter().map(|source| SOURCE_MEMORY + source.listed_cost()).sum(), need)?;
        let slot = |(index, source): (usize, Source)| {
            let own =
                |all: &Payload| all.clone().into_iter().filter(|(_, file)| file.source == index).collect();
            let files: Option<Payload> = adopted.map(own);
            let feed = match (&source.object, &source.kind) {
                (Some(object), _) => Some(projector.objects.subscribe(object, need)?),
                (_, Kind::Token(spec, item)) => {
                    let token = files.as_ref().and_then(|files| Some(files.get(&item.path)?.content.clone()));
                    Some(spec.clone().feed(projector.minter.clone().ok_or(PlanError::NoTokens)?, token))
                }
                _ => None,
            };
            let mut charge = budget.empty_charge();
            charge.set(files.as_ref().map_or(0, |files| source.cost(files)));
            Ok(Slot { source, feed, taken: Content::Unknown, files, charge })
        };
        Ok(Self {
            slots: sources.into_iter().enumerate().map(slot).collect::<Result<_, ProjectionError>>()?,
            spread_until: None,
            size_cap: projector.size_cap,
            lacks_memory: false,
            _charge: charge,
        })
    }

    pub fn is_confidential(&self, source: usize) -> bool {
        self.slots.get(source).is_none_or(|slot| slot.source.is_confidential())
    }

    pub fn are_heard(&self) -> bool {
        self.slots.iter().all(|slot| slot.taken != Content::Unknown)
    }

    /// Whether the API server has yet to say anything of some source.
    pub fn are_unknown(&self) -> bool {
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
        self.slots.iter().map(|slot| slot.source.items() + slot.feed.as_ref().map_or(0, keys)).sum()
    }

    /// What the first source that has given no files is still waiting for.
    pub fn awaited(&self) -> Option<SourceError> {
        let slot = self.slots.iter().find(|slot| slot.files.is_none())?;
        let failure = slot.feed.as_ref().and_then(|feed| feed.known.borrow().failure.clone());
        let silence = || Cause::Unreadable("the API server has not answered".to_owned());
        Some(slot.source.error(failure.map_or_else(silence, |(cause, _)| cause)))
    }

    /// Merges the sources, later ones winning. Edits are taken at a moment within `spread`.
    pub fn gather(&mut self, pod: &Pod, spread: Duration) -> Gathered {
        let latest: Vec<Known> = self.slots.iter_mut().map(Slot::latest).collect();
        let is_holding = self.hold_edits(&latest, pod, spread);
        let mut gathered =
            Gathered { payload: Some(Payload::new()), errors: vec![], due: self.spread_until, heard: None };
        for (index, (slot, known)) in self.slots.iter_mut().zip(latest).enumerate() {
            if !(is_holding && slot.source.is_spread()) && slot.taken != known.content {
                gathered.heard = gathered.heard.into_iter().chain(known.heard).min();
                slot.taken = known.content;
            }
            match (slot.update_files(index, pod, self.size_cap), known.failure) {
                (Err(error), _) => gathered.errors.push((index, error)),
                (Ok(()), failure) => match failure.map(|(cause, since)| (cause, since + FAILURE_PATIENCE)) {
                    Some((_, due)) if due > Instant::now() => {
                        gathered.due = gathered.due.into_iter().chain([due]).min()
                    }
                    Some((cause, _)) => gathered.errors.push((index, slot.source.error(cause))),
                    None => {}
                },
            }
            gathered.payload = gathered.payload.zip(slot.files.clone()).map(|(mut all, mut own)| {
                all.append(&mut own);
                all
            });
        }
        self.lacks_memory = gathered.errors.iter().any(|(_, error)| matches!(error, SourceError::Memory(_)));
        gathered
    }

    pub fn lack_memory(&self) -> bool {
        self.lacks_memory
    }

    fn hold_edits(&mut self, latest: &[Known], pod: &Pod, spread: Duration) -> bool {
        let is_edit =
            |(slot, known): &(&Slot, &Known)| slot.source.is_spread() && slot.taken != known.content;
        if !spread.is_zero() && self.spread_until.is_none() {
            let edit = self.slots.iter().zip(latest).find(is_edit);
            self.spread_until =
                edit.map(|(_, known)| Instant::now() + spread.mul_f64(share(&pod.id().uid, &known.version)));
        }
        self.spread_until.take_if(|moment| *moment <= Instant::now());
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
    /// After an error, and while the content is not known, the last good files stay.
    fn update_files(&mut self, index: usize, pod: &Pod, size_cap: u64) -> Result<(), SourceError> {
        if let Some(files) = self.source.files(index, &self.taken, pod, size_cap)? {
            self.charge.try_resize(self.source.cost(&files))?;
            self.files = Some(files);
        }
        Ok(())
    }

    fn latest(&mut self) -> Known {
        match &mut self.feed {
            Some(feed) => feed.known.borrow_and_update().clone(),
            None => Known { content: Content::Present(Default::default()), ..Known::default() },
        }
    }
}

/// A fraction that is random across pods and edits, and the same for all of one pod's volumes.
fn share(pod_uid: &str, version: &str) -> f64 {
    f64::from(u32::from_str_radix(&sha256_hex(format!("{pod_uid}/{version}"))[..8], 16).unwrap_or(0))
        / f64::from(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_spread_evenly_and_in_a_new_order_for_each_edit() {
        let tenths =
            |version| (0..1000).map(move |pod| (share(&format!("pod-{pod}"), version) * 10.0) as usize);
        for tenth in 0..10 {
            assert!((60..140).contains(&tenths("7").filter(|own| *own == tenth).count()));
        }
        assert!(tenths("7").zip(tenths("8")).filter(|(a, b)| a == b).count() < 140);
    }
}
