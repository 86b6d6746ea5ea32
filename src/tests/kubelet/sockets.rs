//! Connections to an agent's sockets, and the registration of its drivers.

use std::path::{Path, PathBuf};

use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::{Status, body::Body};
use tower::util::BoxService;

use crate::{
    csi::{
        messages::node_client::NodeClient,
        registration_messages::{RegistrationStatus, registration_client::RegistrationClient},
    },
    tests::{cluster::Cluster, waiting::becomes},
    volumes::request::Plugin,
};

pub type Channel =
    BoxService<http::Request<Body>, http::Response<hyper::body::Incoming>, hyper::Error>;

pub fn message(status: Status) -> String {
    status.message().to_owned()
}

fn origin() -> http::Uri {
    "http://localhost".parse().unwrap()
}

async fn open(path: PathBuf) -> Result<Channel, String> {
    let socket = UnixStream::connect(path)
        .await
        .map_err(|error| error.to_string())?;
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(|error| error.to_string())?;
    tokio::spawn(connection);
    Ok(BoxService::new(tower::service_fn(move |call| {
        sender.send_request(call)
    })))
}

/// Like the kubelet, the stand-in opens a connection for each call.
pub async fn connect(root: &Path, driver: &str) -> Result<NodeClient<Channel>, String> {
    let channel = open(root.join(format!("kubelet/plugins/{driver}/csi.sock"))).await?;
    Ok(NodeClient::with_origin(channel, origin()))
}

impl Cluster {
    /// Tells the node's agent that the kubelet has accepted all its drivers. Only its FlexNode's status depends on that.
    #[track_caller]
    pub fn register_drivers(&self, node: usize) {
        let notify = async |plugin: Plugin| {
            let socket = format!("kubelet/plugins_registry/{}-reg.sock", plugin.name());
            let channel = open(self.nodes[node].root.join(socket)).await?;
            let accepted = RegistrationStatus {
                plugin_registered: true,
                error: String::new(),
            };
            let mut client = RegistrationClient::with_origin(channel, origin());
            client
                .notify_registration_status(accepted)
                .await
                .map(drop)
                .map_err(message)
        };
        for plugin in Plugin::ALL {
            becomes(
                || self.kubelets.process.runtime().block_on(notify(plugin)),
                Ok(()),
            );
        }
    }
}
