//! What the agent and its copier say to each other, as one line of JSON each.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::SystemTime,
};

use flexor_api::ArchiveIn;
use flexor_copy::tls::Key;
use serde::{Deserialize, Serialize};

/// The first line that the copier reads.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// A copier of an earlier agent may still hold this.
    pub lock: PathBuf,
    pub source: Option<Source>,
    pub destination: Option<PathBuf>,
    /// Stands for the volume that is on another node.
    pub peer: Option<Peer>,
    pub archive: Option<ArchiveIn>,
    /// The size of the new volume.
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    /// The path is a pod's mount. The copier takes a copy of that, so the pod can end.
    pub is_borrowed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub own_key: Key,
    pub public_key: Vec<u8>,
    pub meeting: Meeting,
}

#[derive(Serialize, Deserialize)]
pub enum Meeting {
    Listen(IpAddr),
    Connect(SocketAddr),
}

/// Only a copier that reads files, and no archive, waits for orders.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Pass,
    /// Has the destination verify what it has so far.
    Check,
    /// Has the mounts of the pods that are paused.
    LastPass(Vec<PathBuf>),
    Finish(SystemTime),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The volumes are open. A receiver gives its port.
    Opened(Option<u16>),
    /// It waits for an order.
    Ready,
    /// The last pass has found that the source still changes. It waits for an order.
    NotStill,
    Progress {
        bytes: u64,
        files: u64,
    },
    Done(SystemTime),
    /// Another try can go on from here.
    Interrupted(String),
    Failed(String),
}
