//! One source of a volume, and the files that it gives.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{
    downward::Field,
    feed::{Cause, Content, Entries},
    memory::{OverBudget, PER_ENTRY},
    objects::Object,
    path::{FilePath, InvalidPath},
    payload::{File, Payload},
    token::TokenSpec,
};
use crate::cluster::pod::Pod;

const PER_ITEM: u64 = 128;

pub struct Source {
    /// What has to be watched for it.
    pub object: Option<Object>,
    pub kind: Kind,
}

pub enum Kind {
    /// A Secret or a ConfigMap. With nothing `listed`, each key is a file with this mode and owner.
    Keys {
        listed: Vec<(String, Item)>,
        optional: bool,
        mode: u32,
        owner: u32,
    },
    Downward(Vec<(Field, Item)>),
    Token(TokenSpec, Item),
    TrustBundle {
        item: Item,
        optional: bool,
    },
}

pub struct Item {
    pub path: FilePath,
    pub mode: u32,
    pub owner: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{0} was not found: create it, or mark the source optional")]
    Missing(String),
    #[error("{object} has no key {key:?}: add it, or mark the source optional")]
    KeyMissing { object: String, key: String },
    #[error("cannot read {object}: {cause}")]
    Unreadable { object: String, cause: String },
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error("the downwardAPI files are past the volume's size cap: list fewer items")]
    TooLarge,
    #[error(transparent)]
    Memory(#[from] OverBudget),
}

impl SourceError {
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::KeyMissing { .. })
    }
}

impl Source {
    pub fn describe(&self) -> String {
        match (&self.object, &self.kind) {
            (Some(object), _) => object.to_string(),
            (_, Kind::Token(spec, _)) => format!("a token for the ServiceAccount {:?}", spec.service_account),
            _ => "the pod".to_owned(),
        }
    }

    pub fn error(&self, cause: Cause) -> SourceError {
        match cause {
            Cause::Unreadable(cause) => SourceError::Unreadable { object: self.describe(), cause },
            Cause::Memory(error) => error.into(),
        }
    }

    /// Whether its edits reach many pods at once, and so are subject to `spreadSeconds`.
    pub fn is_spread(&self) -> bool {
        matches!(self.kind, Kind::Keys { .. } | Kind::TrustBundle { .. })
    }

    /// Whether even a fragment of its text must stay out of events.
    pub fn is_confidential(&self) -> bool {
        matches!(self.object, Some(Object::Secret { .. })) || matches!(self.kind, Kind::Token(..))
    }

    /// How many files the pod's spec lists for it.
    pub fn items(&self) -> usize {
        match &self.kind {
            Kind::Keys { listed, .. } => listed.len(),
            Kind::Downward(fields) => fields.len(),
            Kind::Token(..) | Kind::TrustBundle { .. } => 1,
        }
    }

    /// The memory that the items take which the pod's spec lists for it.
    pub fn listed_cost(&self) -> u64 {
        let cost = |text: usize, item: &Item| PER_ITEM + (text + item.path.as_str().len()) as u64;
        match &self.kind {
            Kind::Keys { listed, .. } => listed.iter().map(|(key, item)| cost(key.len(), item)).sum(),
            Kind::Downward(fields) => fields.iter().map(|(_, item)| cost(PER_ENTRY as usize, item)).sum(),
            Kind::Token(spec, item) => cost(spec.audience.as_ref().map_or(0, String::len), item),
            Kind::TrustBundle { item, .. } => cost(0, item),
        }
    }

    /// The memory that its files take. The values of an object's keys are shared, and charged where they arrive.
    pub fn cost(&self, files: &Payload) -> u64 {
        let is_shared = matches!(self.kind, Kind::Keys { .. });
        // A path is held by the source, by the written payload and by the kernel.
        let own = |path: &FilePath, file: &File| {
            3 * path.as_str().len() + if is_shared { 0 } else { file.content.len() }
        };
        files.iter().map(|(path, file)| PER_ENTRY + own(path, file) as u64).sum()
    }

    /// `index` is this source's place in the volume. `None` while the content is not known.
    pub fn files(
        &self,
        index: usize,
        content: &Content,
        pod: &Pod,
        size_cap: u64,
    ) -> Result<Option<Payload>, SourceError> {
        let file = |item: &Item, content: Bytes| {
            (
                item.path.clone(),
                File { content, mode: item.mode, owner: item.owner, source: index, is_adopted: false },
            )
        };
        let none = Entries::new();
        let entries = match (content, &self.kind) {
            (Content::Unknown, _) => return Ok(None),
            (Content::Present(entries), _) => entries,
            (
                Content::Missing,
                Kind::Keys { optional: true, .. } | Kind::TrustBundle { optional: true, .. },
            ) => &none,
            (Content::Missing, _) => return Err(SourceError::Missing(self.describe())),
        };
        let mut files = Payload::new();
        match &self.kind {
            Kind::Keys { listed, mode, owner, .. } if listed.is_empty() => {
                for (key, value) in entries {
                    files.extend([file(
                        &Item { path: FilePath::new(key)?, mode: *mode, owner: *owner },
                        value.clone(),
                    )]);
                }
            }
            Kind::Keys { listed, optional, .. } => {
                for (key, item) in listed {
                    match entries.get(key) {
                        None if !optional => {
                            return Err(SourceError::KeyMissing {
                                object: self.describe(),
                                key: key.clone(),
                            });
                        }
                        value => files.extend(value.map(|value| file(item, value.clone()))),
                    }
                }
            }
            Kind::Downward(fields) => {
                // Each of a thousand items may be a copy of all the pod's annotations.
                let mut room = size_cap;
                for (field, item) in fields {
                    let value = field.value(pod, entries);
                    room = room.checked_sub(value.len() as u64).ok_or(SourceError::TooLarge)?;
                    files.extend([file(item, value.into())]);
                }
            }
            Kind::Token(_, item) => files.extend(entries.values().map(|token| file(item, token.clone()))),
            Kind::TrustBundle { item, .. } => files.extend([file(item, certificates(entries).into())]),
        }
        Ok(Some(files))
    }
}

/// Each certificate once, without comments or headers. Sorted, so that the same set is never a change.
fn certificates(bundles: &Entries) -> String {
    let blocks = bundles.values().flat_map(|bundle| pem::parse_many(bundle).unwrap_or_default());
    let unique: BTreeSet<Vec<u8>> = blocks.map(pem::Pem::into_contents).collect();
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    unique.into_iter().map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der), unix)).collect()
}
