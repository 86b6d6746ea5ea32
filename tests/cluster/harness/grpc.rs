//! Calls the CSI sockets of a node in the same way as the kubelet does.

use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::body::Body;
use tower::util::BoxService;

use self::proto::*;
use super::{Node, Pod, Value, api::RUNTIME, json, merged, text};

#[allow(clippy::all, dead_code, reason = "generated")]
pub mod proto {
    tonic::include_proto!("csi.v1");
}

type Channel = BoxService<http::Request<Body>, http::Response<hyper::body::Incoming>, hyper::Error>;

async fn connect(node: Node, driver: &str) -> std::io::Result<Channel> {
    let socket = tokio::net::UnixStream::connect(
        node.path(&format!("{}/plugins/{driver}/csi.sock", node.kubelet_root)),
    )
    .await?;
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(std::io::Error::other)?;
    tokio::spawn(connection);
    Ok(BoxService::new(tower::service_fn(move |request| {
        sender.send_request(request)
    })))
}

type Answer<T> = Result<tonic::Response<T>, tonic::Status>;

/// Calls the CSI Node service. Like the kubelet, this opens a new connection for each call.
pub fn node<T>(
    node: Node,
    driver: &str,
    call: impl AsyncFnOnce(&mut proto::node_client::NodeClient<Channel>) -> Answer<T>,
) -> Result<T, tonic::Status> {
    RUNTIME.block_on(async {
        let mut client = proto::node_client::NodeClient::with_origin(
            connect(node, driver).await?,
            "http://localhost".parse().unwrap(),
        );
        call(&mut client).await.map(tonic::Response::into_inner)
    })
}

/// Builds a publish request for a volume that the kubelet does not know. The target is in the
/// folder of a real pod, so that the volume is not cleaned up as an orphan.
pub fn request(pod: &Pod, name: &str, attributes: Value) -> NodePublishVolumeRequest {
    let namespace = text(&pod.get()["metadata"]["namespace"]);
    let from_kubelet = json!({"csi.storage.k8s.io/pod.uid": pod.uid, "csi.storage.k8s.io/pod.name": pod.name, "csi.storage.k8s.io/pod.namespace": namespace});
    NodePublishVolumeRequest {
        volume_id: format!("{}-{name}", pod.uid),
        target_path: pod.target(name),
        volume_capability: Some(VolumeCapability {
            access_type: Some(volume_capability::AccessType::Mount(Default::default())),
            access_mode: Some(volume_capability::AccessMode { mode: 1 }),
        }),
        volume_context: serde_json::from_value(merged(from_kubelet, attributes)).unwrap(),
        ..Default::default()
    }
}

pub fn publish(
    node: Node,
    driver: &str,
    request: &NodePublishVolumeRequest,
) -> Result<(), tonic::Status> {
    self::node(node, driver, async |client| {
        client.node_publish_volume(request.clone()).await
    })
    .map(drop)
}

pub fn unpublish(
    node: Node,
    driver: &str,
    request: &NodePublishVolumeRequest,
) -> Result<(), tonic::Status> {
    let request = NodeUnpublishVolumeRequest {
        volume_id: request.volume_id.clone(),
        target_path: request.target_path.clone(),
    };
    self::node(node, driver, async |client| {
        client.node_unpublish_volume(request).await
    })
    .map(drop)
}
