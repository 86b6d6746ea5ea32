//! Serves a CSI driver's two sockets. They are created again whenever one goes missing or the
//! kubelet rejects the registration.

use std::{
    fs::Permissions,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use tokio::{
    net::UnixListener,
    sync::{mpsc, watch},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Status, service::Routes, transport::Server};

use super::{
    identity::Identity,
    intake,
    node::Node,
    observe::observe,
    proto::{
        csi::{identity_server::IdentityServer, node_server::NodeServer},
        registration::registration_server::RegistrationServer,
    },
    registration::Registration,
};
use crate::{
    host::{During, HostError, files},
    support::{Backoff, Task},
    volumes::{Volumes, request::Plugin},
};

const CHECK_PERIOD: Duration = Duration::from_secs(2);

/// Whether the kubelet has accepted the driver, or why not.
pub type Registered = Result<(), String>;

pub fn serve(plugin: Plugin, volumes: Arc<Volumes>, node: String) -> watch::Receiver<Registered> {
    let waiting = || Err("the kubelet has not asked for it yet".to_owned());
    let (state, receiver) = watch::channel(waiting());
    tokio::spawn(async move {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
        loop {
            let root = volumes.layout().kubelet_root.clone();
            let service = Node {
                plugin,
                volumes: volumes.clone(),
                name: node.clone(),
            };
            let cause = serve_once(&root, service, &state)
                .await
                .unwrap_or_else(|error| error.to_string());
            tracing::warn!(
                driver = plugin.name(),
                cause,
                "registering with the kubelet again"
            );
            if state.send_replace(Err(cause)).is_ok() {
                backoff.reset();
            }
            backoff.wait().await;
        }
    });
    receiver
}

fn paths(kubelet_root: &Path, plugin: Plugin) -> [PathBuf; 2] {
    let name = plugin.name();
    [
        format!("plugins/{name}/csi.sock"),
        format!("plugins_registry/{name}-reg.sock"),
    ]
    .map(|path| kubelet_root.join(path))
}

/// Makes the kubelet forget the driver. Mounted volumes are not affected.
pub fn deregister(kubelet_root: &Path, plugin: Plugin) {
    let sockets = paths(kubelet_root, plugin);
    if let Err(error) = sockets
        .iter()
        .try_for_each(|socket| files::remove_file(socket))
    {
        tracing::warn!(%error, "a socket stays behind");
    }
    files::remove_empty_parents(&sockets[0], &kubelet_root.join("plugins"));
}

/// Serves both sockets until they have to be created again, and returns the reason.
async fn serve_once(
    kubelet_root: &Path,
    service: Node,
    state: &watch::Sender<Registered>,
) -> Result<String, HostError> {
    let plugin = service.plugin;
    let [endpoint, registration_path] = paths(kubelet_root, plugin);
    let csi = Socket::listen(
        plugin,
        endpoint.clone(),
        Routes::new(IdentityServer::new(Identity(plugin))).add_service(NodeServer::new(service)),
    )?;
    let (results, mut received) = mpsc::unbounded_channel();
    let registration = Routes::new(RegistrationServer::new(Registration {
        plugin,
        endpoint,
        results,
    }));
    let registration = Socket::listen(plugin, registration_path, registration)?;
    loop {
        match tokio::time::timeout(CHECK_PERIOD, received.recv()).await {
            Ok(Some(Ok(()))) => {
                tracing::info!(driver = plugin.name(), "registered with the kubelet");
                state.send_replace(Ok(())).ok();
            }
            Ok(Some(Err(error))) => return Ok(format!("the kubelet refused it: {error}")),
            Ok(None) => return Ok("its registration server has ended".to_owned()),
            Err(_) if csi.is_in_place() && registration.is_in_place() => {}
            Err(_) => return Ok("one of its sockets was removed".to_owned()),
        }
    }
}

struct Socket {
    path: PathBuf,
    inode: u64,
    _server: Task,
}

impl Socket {
    fn listen(plugin: Plugin, path: PathBuf, routes: Routes) -> Result<Self, HostError> {
        files::create_folders(path.parent().unwrap_or(&path), 0o750)?;
        files::remove_file(&path)?;
        let listener = UnixListener::bind(&path).during("listen on", &path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).during("protect", &path)?;
        let inode = path.metadata().during("inspect", &path)?.ino();
        let connections = UnixListenerStream::new(listener).and_then(intake::accept_with_limit);
        let routes = Routes::from(
            routes
                .into_axum_router()
                .fallback(async || {
                    Status::unimplemented("Flexor serves only CSI's Identity and Node services")
                        .into_http::<axum::body::Body>()
                })
                .layer(axum::middleware::from_fn(intake::read_with_limit))
                .layer(axum::middleware::from_fn_with_state(plugin, observe)),
        );
        let server = Task::spawn(async move {
            let mut server = Server::builder().initial_stream_window_size(intake::WINDOW);
            if let Err(error) = server
                .add_routes(routes)
                .serve_with_incoming(connections)
                .await
            {
                tracing::error!(%error, "a gRPC server has failed");
            }
        });
        Ok(Self {
            path,
            inode,
            _server: server,
        })
    }

    fn is_in_place(&self) -> bool {
        self.path
            .metadata()
            .is_ok_and(|file| file.ino() == self.inode)
    }
}
