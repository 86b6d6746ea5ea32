//! Serves requests from `flexor volumes` and `flexor release` on a Unix socket. The socket is
//! inside the agent's own pod, where no other pod can reach it.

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
    volumes::{Volumes, recovery::selection::Selection, table::entry::Entry},
};

/// `/dev/shm` is the only folder that every container runtime makes both writable and private to
/// the pod.
const SOCKET: &str = "/dev/shm/flexor.sock";
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// The agent answers a release request within two minutes, even if the release is still running.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(130);
const MAX_REQUEST_BYTES: u64 = 64 * 1024;

/// Both ends are the same binary, so this format may change in any release.
#[derive(Serialize, Deserialize)]
pub enum AdminRequest {
    List,
    Release(Selection),
}

/// The volumes that were listed or released, or the reason for a refusal.
pub type AdminResponse = Result<Vec<Entry>, String>;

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

pub async fn serve(listener: UnixListener, volumes: Arc<Volumes>) -> io::Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The process may be out of file descriptors, which is temporary.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        tokio::spawn(serve_connection(stream, volumes.clone()));
    }
}

async fn serve_connection(
    mut stream: tokio::net::UnixStream,
    volumes: Arc<Volumes>,
) -> io::Result<()> {
    let mut request = vec![];
    tokio::time::timeout(
        TRANSFER_TIMEOUT,
        (&mut stream)
            .take(MAX_REQUEST_BYTES)
            .read_to_end(&mut request),
    )
    .await??;
    let answer: AdminResponse = match serde_json::from_slice(&request)? {
        AdminRequest::List => Ok(volumes.list()),
        AdminRequest::Release(selection) => volumes
            .release(&selection)
            .await
            .map(|entry| vec![entry])
            .map_err(|error| describe(&*error)),
    };
    tokio::time::timeout(
        TRANSFER_TIMEOUT,
        stream.write_all(&serde_json::to_vec(&answer)?),
    )
    .await?
}

pub fn send(request: &AdminRequest) -> io::Result<AdminResponse> {
    let agent = UnixStream::connect(SOCKET)?;
    agent.set_read_timeout(Some(if matches!(request, AdminRequest::List) {
        TRANSFER_TIMEOUT
    } else {
        RELEASE_TIMEOUT
    }))?;
    serde_json::to_writer(&agent, request)?;
    agent.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_str(&io::read_to_string(agent)?)?)
}
