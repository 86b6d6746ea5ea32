//! Makes one volume equal to another. This crate knows two open volumes and a byte stream, and nothing of Kubernetes.
//!
//! ```text
//! source ──▶ pass ──changes──▶ destination            on one node
//!             │       └──▶ stream ──▶ destination     on two
//!           model: what the destination has
//! ```
//!
//! A tenant may change the source at any moment, and the stream comes from another node. Neither is trusted.
//! Its Rust interface is for Flexor's own programs, and may change in any release.

pub mod archive;
mod attributes;
mod change;
mod content;
mod destination;
mod error;
mod model;
mod pass;
mod session;
mod stream;
#[cfg(test)]
mod tests;
pub mod tls;
mod volume;

pub use self::{
    destination::Destination,
    error::CopyError,
    pass::Progress,
    session::{Session, Stream},
    stream::receive,
    volume::Volume,
};
