//! The changes that make a destination equal to its source.

use std::fs::File;

use serde::{Deserialize, Serialize};

use crate::{attributes::Attributes, error::Result};

/// Each comes with a path and with data, which most leave empty. Whatever makes a file replaces what has its name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Remove,
    MakeFolder,
    MakeFile,
    /// A whole small file. The data is its content.
    PutFile(Attributes),
    /// A symlink, whose target is the data, or a device, a pipe or a socket.
    PutSpecial {
        attributes: Attributes,
        device: u64,
    },
    /// A further name for the file whose path is the data. The folder keeps its times.
    Link,
    Write {
        offset: u64,
    },
    Zero {
        offset: u64,
        length: u64,
    },
    Resize(u64),
    SetAttributes(Attributes),
}

/// Takes the changes of a pass, from several threads. Those of one path come in order.
pub trait Sink: Sync {
    fn apply(&self, path: &[u8], change: Change, data: &[u8]) -> Result<()>;

    /// Lets a new file share the source's blocks, if the filesystem can. Returns that file.
    fn reflink(&self, _path: &[u8], _source: &File) -> Option<File> {
        None
    }

    /// A pass has ended.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// For a pass that only builds the model.
pub struct Nowhere;

impl Sink for Nowhere {
    fn apply(&self, _: &[u8], _: Change, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
