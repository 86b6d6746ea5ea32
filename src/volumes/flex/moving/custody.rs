//! Keeps this node's word on whether its copy of a moved volume is the volume.
//!
//! ```text
//! old node:  Held ──▶ Sealed ──▶ Left ──▶ Deleted        new node:  Arriving ──▶ Filled ──▶ Held
//!              └────────┴──▶ Stayed                                     └──────────┴──▶ Deleted
//! ```
//!
//! The old node's step from Sealed is the handover. The new node becomes Held only after Left, and its copy is deleted only
//! after Stayed. Neither state changes again within that move, so no restore of etcd can lead to both.

use std::{collections::BTreeMap, io::ErrorKind, time::Duration};

use flexor_api::{Custody, CustodyState, FlexTaskSpec, HOME_NODE_ANNOTATION};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::MoveFailure;
use crate::{
    host::{During, files, off_thread},
    protocol::options::is_reserved_option,
    state::format,
    support::fail_point,
    volumes::{VolumeError, context::Context, flex::mount::origin},
};

/// The kubelet gives a call two minutes, and waits longer before each further try.
const HANDOVER_WAIT: Duration = Duration::from_secs(100);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub custody: Custody,
    /// The options of this node's copy. A restored PersistentVolume has those of another.
    pub options: BTreeMap<String, String>,
}

impl Record {
    pub fn new(task: &FlexTaskSpec, id: &str, state: CustodyState) -> Self {
        let custody = Custody {
            state,
            id: id.to_owned(),
            other_node: task.other_node.clone().unwrap_or_default(),
        };
        Self {
            custody,
            options: task.volume.options.clone(),
        }
    }

    pub fn is(&self, id: &str, states: &[CustodyState]) -> bool {
        self.custody.id == id && states.contains(&self.custody.state)
    }
}

/// A volume that has never moved has no record.
pub fn read(cx: &Context, handle: &str) -> Result<Option<Record>, VolumeError> {
    let path = cx.layout.custody(handle);
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.during("read", &path)?,
    };
    Ok(Some(
        format::decode(&bytes).map_err(|error| MoveFailure::Unreadable(path, error))?,
    ))
}

/// The caller holds the volume's lock, here and below.
pub async fn write(cx: &Context, handle: &str, record: &Record) -> Result<(), VolumeError> {
    let (path, record) = (cx.layout.custody(handle), record.clone());
    fail_point("before custody");
    off_thread(move || {
        let bytes = format::encode(&record)
            .map_err(std::io::Error::other)
            .during("write", &path)?;
        files::replace(&path, &bytes, 0o600)
    })
    .await?;
    fail_point("custody");
    cx.custody_changed.notify_waiters();
    Ok(())
}

/// Sets the state, if this move has left one of those in `from`. Returns the record as it is afterwards.
pub async fn advance(
    cx: &Context,
    handle: &str,
    id: &str,
    from: &[CustodyState],
    to: CustodyState,
) -> Result<Option<Record>, VolumeError> {
    let mut found = read(cx, handle)?;
    if let Some(record) = found
        .as_mut()
        .filter(|own| own.is(id, from) && own.custody.state != to)
    {
        record.custody.state = to;
        write(cx, handle, record).await?;
    }
    Ok(found)
}

/// Like [`advance`], but any other state is an error.
pub async fn require(
    cx: &Context,
    handle: &str,
    id: &str,
    from: &[CustodyState],
    to: CustodyState,
) -> Result<(), VolumeError> {
    let found = advance(cx, handle, id, from, to).await?;
    Ok(found
        .filter(|own| own.is(id, &[to]))
        .map(drop)
        .ok_or(MoveFailure::Ended)?)
}

/// Lets the successor's mount go on at the moment of the handover. It needs no lock.
pub async fn wait_for_handover(cx: &Context, handle: &str) {
    let is_arriving = |own: Record| {
        matches!(
            own.custody.state,
            CustodyState::Arriving | CustodyState::Filled
        )
    };
    let wait = async {
        loop {
            let changed = cx.custody_changed.notified();
            if !read(cx, handle).ok().flatten().is_some_and(is_arriving) {
                return;
            }
            changed.await;
        }
    };
    let _ = tokio::time::timeout(HANDOVER_WAIT, wait).await;
}

#[derive(Clone, Copy)]
pub enum User<'a> {
    Pod,
    /// The copier of the move that has this ID.
    Move(&'a str),
    /// Another copy, or a growth.
    Other,
}

/// Fails unless this user may have the node's copy. `name` is the PersistentVolume's.
pub async fn admit(
    cx: &Context,
    handle: &str,
    name: &str,
    user: User<'_>,
) -> Result<(), VolumeError> {
    use CustodyState::*;
    let Some(Record { custody, .. }) = read(cx, handle)? else {
        return Ok(());
    };
    let Custody {
        state,
        id,
        other_node,
    } = custody;
    let failure = match (state, user) {
        (Held | Stayed, _) => return Ok(()),
        (Sealed | Arriving | Filled, User::Move(own)) if own == id => return Ok(()),
        (Sealed, User::Pod) if is_home(cx, handle, name).await? => {
            // A restore of etcd may have removed the move. If it has not, the move now goes back.
            return require(cx, handle, &id, &[Sealed], Stayed).await;
        }
        (Sealed, _) => MoveFailure::Leaving(other_node),
        (Arriving | Filled, _) => MoveFailure::Arriving(other_node),
        (Left | Deleted, _) => MoveFailure::Elsewhere {
            node: other_node,
            volume: name.to_owned(),
        },
    };
    Err(failure.into())
}

/// A volume that has come back to this node may lie elsewhere than before, and its old place may be another volume's.
pub fn check_options(
    cx: &Context,
    handle: &str,
    options: &BTreeMap<String, String>,
) -> Result<(), VolumeError> {
    let own = |all: &BTreeMap<String, String>| {
        Vec::from_iter(
            all.clone()
                .into_iter()
                .filter(|(key, _)| !is_reserved_option(key)),
        )
    };
    match read(cx, handle)? {
        Some(record) if record.custody.is_the_volume() && own(&record.options) != own(options) => {
            Err(MoveFailure::OtherOptions(cx.layout.custody(handle)).into())
        }
        _ => Ok(()),
    }
}

async fn is_home(cx: &Context, handle: &str, name: &str) -> Result<bool, VolumeError> {
    let volume = origin::persistent_volume(cx, name, handle).await?;
    Ok(volume.annotations().get(HOME_NODE_ANNOTATION) == Some(&cx.node))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_the_first_format_is_read() {
        let text = include_bytes!(
            "../../../../tests/fixtures/state-v1/moves/0123456789abcdef0123456789abcdef.json"
        );
        let own: Record = format::decode(text).unwrap();
        assert!(own.is("00000000000000a1", &[CustodyState::Left]));
        assert_eq!(
            (&*own.custody.other_node, &*own.options["disk"]),
            ("node2", "/mnt")
        );
    }
}
