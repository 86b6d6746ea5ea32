//! The model is what the reader knows of the destination. It takes about 100 bytes for a file, and 24 for a block.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use twox_hash::{XxHash3_64, XxHash3_128};

/// The most files and blocks in one volume, in millions.
pub const MAX_MILLIONS: u64 = 20;
const BLOCK_SIZES: [u64; 2] = [16 << 10, 4 << 20];
/// A full volume has about this many blocks.
const BLOCKS: u64 = 1 << 20;

/// What both sides of one copy must agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    seed: u64,
    block_size: u64,
    /// The size of a raw source. The destination may be larger.
    pub device_size: Option<u64>,
}

impl Terms {
    pub fn new(volume_size: u64, device_size: Option<u64>) -> Self {
        Self {
            seed: fastrand::u64(..),
            block_size: (volume_size / BLOCKS).next_power_of_two(),
            device_size,
        }
    }

    pub fn block_size(&self) -> u64 {
        self.block_size.clamp(BLOCK_SIZES[0], BLOCK_SIZES[1])
    }

    pub fn hash_block(&self, data: &[u8]) -> [u8; 16] {
        XxHash3_128::oneshot_with_seed(self.seed, data).to_le_bytes()
    }

    /// The result is the same on amd64 and arm64, and in every release, since archives store it.
    pub fn hash(&self, numbers: &[u64], texts: &[&[u8]]) -> u64 {
        let mut bytes = Vec::with_capacity(128);
        numbers
            .iter()
            .for_each(|own| bytes.extend(own.to_le_bytes()));
        for text in texts {
            bytes.extend((text.len() as u64).to_le_bytes());
            bytes.extend(*text);
        }
        XxHash3_64::oneshot_with_seed(self.seed, &bytes)
    }
}

/// A hash of what shows that a file has changed. It is never 0.
pub fn stamp(parts: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish() | 1
}

/// A checksum of one file, or the sum over a whole volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub content: u64,
    pub attributes: u64,
}

impl Digest {
    pub fn add(&mut self, other: Self) {
        self.content = self.content.wrapping_add(other.content);
        self.attributes = self.attributes.wrapping_add(other.attributes);
    }

    /// Ties a file's digest to the hash of its names.
    pub fn named(self, names: u64, terms: &Terms) -> Self {
        Self {
            content: terms.hash(&[names, self.content], &[]),
            attributes: terms.hash(&[names, self.attributes], &[]),
        }
    }
}

/// The number and the hash of a block that is not all zeros.
pub type Block = (u64, [u8; 16]);

#[derive(Default)]
pub struct Entry {
    pub name: Box<[u8]>,
    /// The file's [`stamp`] before it was read, or 0 if the next pass has to read it again.
    pub stamp: u64,
    pub digest: Digest,
    pub body: Body,
    /// The inode's place on the disk, or 0 once the name has gone.
    pub order: u32,
}

#[derive(Default)]
#[allow(
    clippy::box_collection,
    reason = "most entries have no list, and this keeps them small"
)]
pub enum Body {
    /// The destination does not have this name.
    #[default]
    Absent,
    /// A file of up to one block, or a special file. It is always sent whole.
    Small,
    /// The blocks are sorted.
    Large(Box<Vec<Block>>),
    /// The entries are sorted by name.
    Folder(Box<Vec<Entry>>),
}
