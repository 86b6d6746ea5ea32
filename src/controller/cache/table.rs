//! A `Table` has the objects of one kind, and their indexes. A clone shares its memory with the original, so every
//! plan can have a view that never changes.

use std::{borrow::Cow, sync::Arc};

use immutable_chunkmap::{map::Map, set::Set};

use super::{
    packing::unpack,
    topics::{Change, Kind, Term, Topic},
};
use crate::{cluster::informer::Watchable, controller::keys::Key};

const CHUNK: usize = 64;

pub trait Stored: Watchable + PartialEq + Sync {
    /// Drops the fields that the controller never reads. Returns whether the object should be stored.
    fn trim(&mut self) -> bool {
        self.meta_mut().annotations = None;
        true
    }

    /// The name, or `namespace/name` for a kind that is watched in every namespace.
    fn key(&self) -> String {
        self.meta().name.clone().unwrap_or_default()
    }

    /// Passes on each term that the object is to be found by.
    fn terms(&self, _add: &mut dyn FnMut(Term)) {}

    /// Whether all that has changed is a private field, which plans see only through [`Term::Handle`].
    fn differs_only_in_handles(&self, _old: &Self) -> bool {
        false
    }

    /// The keys that are about this object. Any other key that reads the object is woken too.
    fn keys(&self) -> Vec<Key> {
        vec![]
    }

    /// The lanes take turns in the queue, so a flood of changes in one does not hold up the others.
    fn lane(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    /// A kind that has an object for each volume calls [`super::pack`] here.
    fn pack(&self) -> Option<Vec<u8>> {
        None
    }
}

#[derive(Clone, PartialEq)]
pub enum Held<K> {
    Whole(Arc<K>),
    Packed(Arc<[u8]>),
}

impl<K: Stored> Held<K> {
    /// A clone has no spare room in its lists.
    fn new(object: &K) -> Self {
        (object.pack()).map_or_else(
            || Self::Whole(object.clone().into()),
            |text| Self::Packed(text.into()),
        )
    }

    pub fn open(&self) -> Option<Cow<'_, K>> {
        match self {
            Self::Whole(object) => Some(Cow::Borrowed(object)),
            Self::Packed(text) => unpack(text).map(Cow::Owned),
        }
    }
}

#[derive(Clone)]
pub struct Entry<K> {
    pub held: Held<K>,
    /// The last list found the object. Anything may have happened before a list, even a restore of etcd.
    pub was_listed: bool,
}

#[derive(Clone)]
pub struct Table<K: Clone> {
    pub kind: Kind,
    pub entries: Map<Arc<str>, Entry<K>, CHUNK>,
    index: Set<(Topic, Arc<str>), CHUNK>,
    /// False until a list has ended, and while the watch fails.
    pub is_current: bool,
    /// The last resource version that the watch has delivered.
    pub position: u64,
}

fn version(object: &impl Stored) -> u64 {
    let text = object.meta().resource_version.as_deref();
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl<K: Stored> Table<K> {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            entries: Map::new(),
            index: Set::new(),
            is_current: false,
            position: 0,
        }
    }

    pub fn members(&self, topic: Topic) -> impl Iterator<Item = &str> {
        (self.index.range((topic, Arc::default())..))
            .map_while(move |(own, key)| (*own == topic).then_some(&**key))
    }

    fn topics_of(&self, object: Option<&K>) -> Vec<Topic> {
        let mut topics = vec![];
        if let Some(object) = object {
            object.terms(&mut |term| topics.push(Topic::members(self.kind, term)));
        }
        topics.sort();
        topics
    }

    /// Adds an object of a list, and returns its keys. It shares the memory of an equal object in `earlier`.
    pub fn add_listed(&mut self, mut object: K, earlier: &Self) -> Vec<Key> {
        if !object.trim() {
            return vec![];
        }
        let (key, keys) = (Arc::<str>::from(object.key()), object.keys());
        for topic in self.topics_of(Some(&object)) {
            self.index.insert_cow((topic, key.clone()));
        }
        let held = Held::new(&object);
        let same = earlier.entries.get(&key).filter(|old| old.held == held);
        let held = same.map_or(held, |old| old.held.clone());
        self.entries.insert_cow(
            key,
            Entry {
                held,
                was_listed: true,
            },
        );
        keys
    }

    /// Takes in an event of the watch.
    pub fn watched(&mut self, object: K, is_deleted: bool) -> Option<Change> {
        self.position = version(&object);
        self.put(object, is_deleted)
    }

    /// Takes in the response to a write, so that the next plan does not repeat the write. A late response is left
    /// out, since the watch may have seen the object go.
    pub fn written(&mut self, mut object: K) -> Option<Change> {
        object.meta_mut().managed_fields = None;
        (version(&object) > self.position).then(|| self.put(object, false))?
    }

    /// Returns `None` if nothing has changed that a plan could read.
    fn put(&mut self, mut object: K, is_deleted: bool) -> Option<Change> {
        let found = (self.entries.get_full(&*object.key()))
            .map(|(key, entry)| (key.clone(), entry.clone()));
        let mut old = found.as_ref().and_then(|(_, entry)| entry.held.open());
        if old
            .as_deref()
            .is_some_and(|old| version(old) > version(&object))
        {
            return None;
        }
        let key = found
            .as_ref()
            .map_or_else(|| object.key().into(), |(key, _)| key.clone());
        let new = (!is_deleted && object.trim()).then_some(object);
        let (before, after) = (self.topics_of(old.as_deref()), self.topics_of(new.as_ref()));
        let mut topics = vec![];
        for &topic in before
            .iter()
            .filter(|own| after.binary_search(own).is_err())
        {
            self.index.remove_cow(&(topic, key.clone()));
            topics.push(topic);
        }
        for &topic in after
            .iter()
            .filter(|own| before.binary_search(own).is_err())
        {
            self.index.insert_cow((topic, key.clone()));
            topics.push(topic);
        }
        if let Some((old, new)) = old.as_mut().zip(new.as_ref()) {
            old.to_mut().meta_mut().resource_version = new.meta().resource_version.clone();
        }
        let pair = new.as_ref().zip(old.as_deref());
        if !pair.is_some_and(|(new, old)| new.differs_only_in_handles(old)) {
            topics.extend([Topic::whole(self.kind), Topic::object(self.kind, &key)]);
        }
        let about = new.as_ref().or(old.as_deref());
        let change = about
            .filter(|_| old.as_deref() != new.as_ref())
            .map(|about| Change {
                topics,
                listed: 0,
                keys: about.keys(),
                lane: Some(Topic::object(self.kind, about.lane())),
            });
        let was_listed = found.as_ref().is_some_and(|(_, entry)| entry.was_listed);
        match new {
            Some(new) => self.entries.insert_cow(
                key,
                Entry {
                    held: Held::new(&new),
                    was_listed,
                },
            ),
            None => self.entries.remove_cow(&key),
        };
        change
    }
}
