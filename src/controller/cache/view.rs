//! `Objects` is one plan's view of one kind. It records what the plan reads.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use elsa::FrozenMap;

use super::{
    table::{Held, Stored, Table},
    topics::{Reads, Term, Topic},
};

pub struct Objects<K: Clone> {
    table: Table<K>,
    unpacked: FrozenMap<Arc<str>, Box<K>>,
    reads: Rc<RefCell<Reads>>,
}

impl<K: Stored> Objects<K> {
    pub fn new(table: Table<K>, reads: &Rc<RefCell<Reads>>) -> Self {
        Self {
            table,
            unpacked: FrozenMap::new(),
            reads: reads.clone(),
        }
    }

    fn note(&self, topic: impl FnOnce() -> Topic, has_found: bool) {
        let (reads, kind) = (&mut *self.reads.borrow_mut(), self.table.kind);
        reads
            .topics
            .extend((reads.whole_kinds & kind == 0).then(topic));
        reads.kinds |= kind;
        reads.looks = reads.looks.saturating_add(1);
        reads.has_found_any |= has_found;
        reads.is_stale |= !self.table.is_current;
    }

    /// Makes the plan depend on every object of the kind. That takes less memory than reading many, one by one.
    pub fn depend_on_all(&self) {
        self.note(|| Topic::whole(self.table.kind), true);
        self.reads.borrow_mut().whole_kinds |= self.table.kind;
    }

    /// For a kind that the plan can do without.
    pub fn if_current(&self) -> Option<&Self> {
        self.reads.borrow_mut().kinds |= self.table.kind;
        self.table.is_current.then_some(self)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        let is_there = self.table.entries.get(key).is_some();
        self.note(|| Topic::object(self.table.kind, key), is_there);
        is_there
    }

    pub fn get(&self, key: &str) -> Option<&K> {
        let found = self.peek(key);
        self.note(|| Topic::object(self.table.kind, key), found.is_some());
        found
    }

    /// Like `get`, but a change of the object does not wake the plan.
    pub fn peek(&self, key: &str) -> Option<&K> {
        let (key, entry) = self.table.entries.get_full(key)?;
        if let Held::Whole(object) = &entry.held {
            return Some(object);
        }
        self.unpacked.get(key).or_else(|| {
            let object = entry.held.open();
            self.reads.borrow_mut().is_stale |= object.is_none();
            Some(
                self.unpacked
                    .insert(key.clone(), object?.into_owned().into()),
            )
        })
    }

    /// Whether the object is older than the last list, so that the leader has not seen all that happened to it.
    pub fn was_listed(&self, key: &str) -> bool {
        (self.table.entries.get(key)).is_none_or(|entry| entry.was_listed)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.depend_on_all();
        self.table.entries.into_iter().map(|(key, _)| &**key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &K)> {
        self.keys().filter_map(|key| Some((key, self.get(key)?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(_, object)| object)
    }

    /// The keys of the objects that have the term, in order.
    pub fn keys_with<'a>(&'a self, term: Term) -> impl Iterator<Item = &'a str> + use<'a, K> {
        let topic = Topic::members(self.table.kind, term);
        let mut keys = self.table.members(topic).peekable();
        self.note(|| topic, keys.peek().is_some());
        // A change of the handles alone does not wake the readers of the whole kind.
        if matches!(term, Term::Handle(_)) {
            self.reads.borrow_mut().topics.push(topic);
        }
        keys
    }

    pub fn any_has(&self, term: Term) -> bool {
        self.keys_with(term).next().is_some()
    }

    pub fn with<'a>(&'a self, term: Term) -> impl Iterator<Item = &'a K> + use<'a, K> {
        self.keys_with(term).filter_map(|key| self.get(key))
    }
}
