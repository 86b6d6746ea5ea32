//! The socket at which `flexor volumes` asks. It is in the agent's own pod, where no other pod can reach it.

use std::{
    fs::Permissions,
    io,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    sync::Arc,
    time::Duration,
};

use tokio::io::AsyncWriteExt;

use crate::{
    host::{During, HostError, files},
    volume::{Volumes, listing::Entry},
};

/// The one folder that every runtime makes writable, and private to the pod.
const SOCKET: &str = "/dev/shm/flexor.sock";
const PATIENCE: Duration = Duration::from_secs(10);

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
        let Ok((mut asker, _)) = listener.accept().await else {
            // A lack of descriptors passes.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let answer = serde_json::to_vec(&volumes.list())?;
        tokio::spawn(async move { tokio::time::timeout(PATIENCE, asker.write_all(&answer)).await });
    }
}

pub fn ask() -> io::Result<Vec<Entry>> {
    let agent = UnixStream::connect(SOCKET)?;
    agent.set_read_timeout(Some(PATIENCE))?;
    Ok(serde_json::from_str(&io::read_to_string(agent)?)?)
}
