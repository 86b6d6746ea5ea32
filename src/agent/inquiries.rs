//! The socket at which `flexor volumes` and `flexor release` ask. It is in the agent's own pod, where no other pod can reach it.

use std::{
    fs::Permissions,
    io,
    net::Shutdown,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    host::{During, HostError, files},
    support::describe,
    volume::{Volumes, listing::Entry, stuck::Selection},
};

/// The one folder that every runtime makes writable, and private to the pod.
const SOCKET: &str = "/dev/shm/flexor.sock";
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// The agent answers a release within two minutes, even if its work goes on.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(130);
const LARGEST_INQUIRY: u64 = 64 * 1024;

/// Both ends are the same binary, so this format may change in any release.
#[derive(Serialize, Deserialize)]
pub enum Inquiry {
    List,
    Release(Selection),
}

/// The volumes that were listed or released, or the reason for a refusal.
pub type Answer = Result<Vec<Entry>, String>;

/// Must be called before the agent leaves its container.
pub fn listen() -> Result<UnixListener, HostError> {
    files::remove_file(SOCKET.as_ref())?;
    let listen = || -> io::Result<UnixListener> {
        let listener = UnixListener::bind(SOCKET)?;
        std::fs::set_permissions(SOCKET, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().during("listen on", SOCKET)
}

pub async fn answer(listener: UnixListener, volumes: Arc<Volumes>) -> io::Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        let Ok((asker, _)) = listener.accept().await else {
            // A lack of descriptors passes.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        tokio::spawn(answer_one(asker, volumes.clone()));
    }
}

async fn answer_one(mut asker: tokio::net::UnixStream, volumes: Arc<Volumes>) -> io::Result<()> {
    let mut inquiry = vec![];
    tokio::time::timeout(TRANSFER_TIMEOUT, (&mut asker).take(LARGEST_INQUIRY).read_to_end(&mut inquiry))
        .await??;
    let answer: Answer = match serde_json::from_slice(&inquiry)? {
        Inquiry::List => Ok(volumes.list()),
        Inquiry::Release(selection) => {
            volumes.release(&selection).await.map(|entry| vec![entry]).map_err(|error| describe(&*error))
        }
    };
    tokio::time::timeout(TRANSFER_TIMEOUT, asker.write_all(&serde_json::to_vec(&answer)?)).await?
}

pub fn ask(inquiry: &Inquiry) -> io::Result<Answer> {
    let agent = UnixStream::connect(SOCKET)?;
    agent.set_read_timeout(Some(if matches!(inquiry, Inquiry::List) {
        TRANSFER_TIMEOUT
    } else {
        RELEASE_TIMEOUT
    }))?;
    serde_json::to_writer(&agent, inquiry)?;
    agent.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_str(&io::read_to_string(agent)?)?)
}
