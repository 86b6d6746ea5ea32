//! Calls the CSI sockets of a real node. `src/tests/csi.rs` checks the services against the specification.

use crate::harness::{
    grpc::{proto::*, publish, request},
    *,
};

pub const FLEX: &str = "flex.flexor.dev";

#[test]
fn a_service_that_flexor_lacks_is_unimplemented_with_a_message() {
    let _case = Case::new("identity");
    let answer = NODE1.run(&format!(
        "curl --silent --include --http2-prior-knowledge --header content-type:application/grpc --data '' \
           --unix-socket {}/plugins/{FLEX}/csi.sock http://localhost/csi.v1.Controller/CreateVolume",
        NODE1.kubelet_root
    ));
    assert_has(&answer, "grpc-status: 12");
    assert_has(&answer, "grpc-message: Flexor");
}

#[test]
fn a_live_volume_is_served_only_for_the_pod_that_the_kubelet_names() {
    let case = Case::new("impostor");
    case.secret("db", json!({"password": "x"}));
    let volumes = live("db", "secret", json!({"secretName": "db"}), json!({}));
    let (here, elsewhere) = (
        case.run("here", NODE1, &volumes),
        case.run("elsewhere", NODE2, &volumes),
    );
    let attributes =
        json!({"sourceVolume": "db-source", "csi.storage.k8s.io/pod.name": "elsewhere"});
    let misnamed = NodePublishVolumeRequest {
        readonly: true,
        ..request(&here, "stolen", attributes.clone())
    };
    let mut foreign = NodePublishVolumeRequest {
        readonly: true,
        ..request(&elsewhere, "stolen", attributes)
    };
    foreign.target_path = foreign
        .target_path
        .replace(NODE2.kubelet_root, NODE1.kubelet_root);
    for request in [misnamed, foreign] {
        assert_has(
            publish(NODE1, "projected.flexor.dev", &request)
                .unwrap_err()
                .message(),
            "on this node",
        );
    }
}
