//! A plan is made again when something that it has read changes. A topic is one thing that can be read: an object, the
//! members of an index, or a whole kind. So no planner needs a list of the changes that matter to it.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

use crate::controller::keys::Key;

/// What an index finds objects by. `Stored::terms` says what each means for a kind.
#[derive(Clone, Copy, Hash)]
pub enum Term<'a> {
    Handle(&'a str),
    /// The name of a PersistentVolume.
    Volume(&'a str),
    ClaimUid(&'a str),
    /// What is being copied.
    Source(&'a str),
    Namespace(&'a str),
    Node(&'a str),
    Hostname(&'a str),
    Driver(&'a str),
    /// A driver and a node.
    DriverOn(&'a str, &'a str),
    /// A driver that has `capacity`.
    Measures(&'a str),
    Class(&'a str),
    /// A class and a node.
    ClassOn(&'a str, &'a str),
    Owner(&'a str),
    CannotGrow,
}

/// A kind of object, as one bit.
pub type Kind = u32;

/// Topics are hashed to save memory. The hash has a random key, so no tenant can choose names that collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic(u64);

impl Topic {
    fn of(value: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(HASHER.hash_one(value))
    }

    pub fn whole(kind: Kind) -> Self {
        Self::of((0, kind))
    }

    pub fn object(kind: Kind, key: &str) -> Self {
        Self::of((1, kind, key))
    }

    pub fn members(kind: Kind, term: Term) -> Self {
        Self::of((2, kind, term))
    }
}

/// What one plan has read.
#[derive(Default)]
pub struct Reads {
    pub topics: Vec<Topic>,
    pub kinds: Kind,
    /// The kinds that were read whole. Their single objects need no topics.
    pub whole_kinds: Kind,
    /// How many objects it has looked at.
    pub looks: u32,
    pub has_found_any: bool,
    /// It has read a kind whose watch does not work, so the plan is void.
    pub is_stale: bool,
}

#[derive(Default)]
pub struct Change {
    pub topics: Vec<Topic>,
    /// The kind of which anything may have changed, after a list.
    pub listed: Kind,
    /// The keys that the changed objects name.
    pub keys: Vec<Key>,
    /// See `Stored::lane`.
    pub lane: Option<Topic>,
}
