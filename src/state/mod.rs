//! Defines the location and format of everything that Flexor keeps on a node's disk.
//!
//! `docs/reference/node.md` describes the format. Every later release must be able to read it.

pub mod format;
pub mod installation;
pub mod layout;
pub mod mount_files;
pub mod record_files;
pub mod shim;
pub mod volume;
