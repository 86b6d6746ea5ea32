//! Defines the [`Source`] trait, which each kind of source implements.

use bytes::Bytes;
use kube::Client;

use super::error::SourceError;
use crate::{
    cluster::pod::Pod,
    volumes::feed::{Entries, Feed},
    volumes::live::{
        error::ProjectionError,
        path::FilePath,
        payload::{File, Payload},
    },
    volumes::watches::Watches,
};

const PER_ITEM: u64 = 128;

/// One source of a volume, such as a Secret with its `items`.
pub trait Source: Send + Sync {
    /// Returns the source's name for error messages, such as `the Secret "db"`.
    fn describe(&self) -> String;

    /// Returns `secret/NAME` or `configmap/NAME`, for a source whose version can be waited for.
    fn object(&self) -> Option<String> {
        None
    }

    /// Starts to watch or to renew the content. Returns `None` if the content comes from the pod
    /// alone. If the volume is already mounted, `adopted` has this source's files.
    fn feed(
        &self,
        feeds: &FeedContext,
        adopted: Option<&Payload>,
    ) -> Result<Option<Feed>, ProjectionError>;

    fn files(&self, input: &Input) -> Result<Payload, SourceError>;

    /// For each file that the pod's spec lists, the memory that this source keeps for it.
    fn item_costs(&self) -> Vec<u64>;

    /// Whether a missing object counts as an empty one.
    fn is_optional(&self) -> bool {
        false
    }

    /// Whether an edit to this source reaches many pods at once, so that `spreadSeconds` applies.
    fn staggers_updates(&self) -> bool {
        false
    }

    /// Whether the source's content is secret, so that no part of it may appear in an event.
    fn is_confidential(&self) -> bool {
        false
    }

    /// Whether the source's files share memory with the feed's entries. Those entries are charged
    /// to the budget when they arrive.
    fn shares_content(&self) -> bool {
        false
    }
}

/// Where sources get their content.
pub struct FeedContext {
    pub watches: Watches,
    pub node: String,
    /// `None` when the agent is not allowed to create tokens.
    pub token_client: Option<Client>,
}

/// What a source makes its files from.
pub struct Input<'a> {
    /// The current entries of the source's feed.
    pub entries: &'a Entries,
    pub pod: &'a Pod,
    pub size_cap: u64,
    /// The source's position in its volume's list of sources.
    pub index: usize,
}

impl Input<'_> {
    pub fn file(&self, item: &Item, content: Bytes) -> (FilePath, File) {
        (
            item.path.clone(),
            File {
                content,
                mode: item.mode,
                owner: item.owner,
                source: self.index,
                is_adopted: false,
            },
        )
    }
}

/// The path, mode and owner of a file that a source produces.
pub struct Item {
    pub path: FilePath,
    pub mode: u32,
    pub owner: u32,
}

impl Item {
    /// Returns the memory that the item takes, including `text` bytes of other text kept with it.
    pub fn cost(&self, text: usize) -> u64 {
        PER_ITEM + (text + self.path.as_str().len()) as u64
    }
}
