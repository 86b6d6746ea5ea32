//! Calls the CSI services directly, and checks their status codes and that calls are idempotent.

use tonic::Code;

use crate::harness::{
    drivers::*,
    grpc::{
        proto::*,
        publish, request, unpublish, {self},
    },
    *,
};

pub const FLEX: &str = "flex.flexor.dev";

fn code<T>(answer: Result<T, tonic::Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[test]
fn both_drivers_identify_themselves_and_refuse_empty_requests() {
    let _case = Case::new("identity");
    for driver in [FLEX, "projected.flexor.dev"] {
        let info = grpc::identity(NODE1, driver, async |client| {
            client.get_plugin_info(GetPluginInfoRequest {}).await
        });
        assert_eq!(
            (&*info.name, &*info.vendor_version),
            (driver, env!("CARGO_PKG_VERSION"))
        );
        grpc::identity(NODE1, driver, async |client| {
            client.probe(ProbeRequest {}).await
        });
        grpc::identity(NODE1, driver, async |client| {
            client
                .get_plugin_capabilities(GetPluginCapabilitiesRequest {})
                .await
        });
        assert_eq!(
            grpc::node(NODE1, driver, async |client| client
                .node_get_info(NodeGetInfoRequest {})
                .await)
            .unwrap()
            .node_id,
            "node1"
        );
        assert_eq!(
            [publish, unpublish].map(|call| code(call(NODE1, driver, &Default::default()))),
            [Code::InvalidArgument; 2]
        );
        let others = [
            code(grpc::node(NODE1, driver, async |client| {
                client
                    .node_stage_volume(NodeStageVolumeRequest::default())
                    .await
            })),
            code(grpc::node(NODE1, driver, async |client| {
                client
                    .node_unstage_volume(NodeUnstageVolumeRequest::default())
                    .await
            })),
            code(grpc::node(NODE1, driver, async |client| {
                client
                    .node_get_volume_stats(NodeGetVolumeStatsRequest::default())
                    .await
            })),
            code(grpc::node(NODE1, driver, async |client| {
                client
                    .node_expand_volume(NodeExpandVolumeRequest::default())
                    .await
            })),
        ];
        assert_eq!(
            others,
            [if driver == FLEX {
                Code::InvalidArgument
            } else {
                Code::Unimplemented
            }; 4]
        );
    }
}

#[test]
fn every_call_can_be_repeated_and_a_conflicting_one_is_refused() {
    let case = Case::new("sanity");
    let (driver, pod) = (
        case.install("share", "", BIND),
        case.run("host", NODE1, &[]),
    );
    let staging_target_path = format!(
        "{}/plugins/kubernetes.io/csi/{FLEX}/sanity/globalmount",
        NODE1.kubelet_root
    );
    let volume = NodePublishVolumeRequest {
        staging_target_path,
        ..request(&pod, "data", json!({"flexor.dev/driver": driver.name}))
    };
    let (volume_id, staging_target_path) =
        (volume.volume_id.clone(), volume.staging_target_path.clone());
    let stage = NodeStageVolumeRequest {
        volume_id: volume_id.clone(),
        staging_target_path: staging_target_path.clone(),
        volume_capability: volume.volume_capability.clone(),
        volume_context: [("flexor.dev/driver".into(), driver.name.clone())].into(),
    };
    let unstage = NodeUnstageVolumeRequest {
        volume_id: volume_id.clone(),
        staging_target_path,
    };
    let unstage = || {
        code(grpc::node(NODE1, FLEX, async |client| {
            client.node_unstage_volume(unstage.clone()).await
        }))
    };
    let stats = |path: &str| {
        let request = NodeGetVolumeStatsRequest {
            volume_id: volume_id.clone(),
            volume_path: path.to_owned(),
        };
        grpc::node(NODE1, FLEX, async |client| {
            client.node_get_volume_stats(request).await
        })
    };
    let expand = NodeExpandVolumeRequest {
        volume_id: "unknown".into(),
        volume_path: "some/path".into(),
        capacity_range: None,
    };
    assert_eq!(
        code(grpc::node(NODE1, FLEX, async |client| client
            .node_expand_volume(expand)
            .await)),
        Code::NotFound
    );
    assert_eq!(code(stats(&volume.target_path)), Code::NotFound);

    for _ in 0..2 {
        grpc::node(NODE1, FLEX, async |client| {
            client.node_stage_volume(stage.clone()).await
        })
        .unwrap();
        std::thread::scope(|scope| {
            (0..4).for_each(|_| drop(scope.spawn(|| publish(NODE1, FLEX, &volume).unwrap())))
        });
    }
    assert_eq!(
        (
            driver.calls_of("mount").len(),
            NODE1.mounts(&volume.target_path).len()
        ),
        (1, 1)
    );
    assert_eq!(
        code(publish(
            NODE1,
            FLEX,
            &NodePublishVolumeRequest {
                readonly: true,
                ..volume.clone()
            }
        )),
        Code::AlreadyExists
    );
    let other = NodePublishVolumeRequest {
        volume_id: "other".into(),
        ..volume.clone()
    };
    assert_eq!(
        [publish, unpublish].map(|call| code(call(NODE1, FLEX, &other))),
        [Code::AlreadyExists, Code::Ok]
    );
    let usage = stats(&volume.target_path).unwrap().usage;
    assert!(
        usage.len() == 2
            && usage
                .iter()
                .all(|usage| usage.total > usage.used && usage.used > 0),
        "{usage:?}"
    );
    assert_eq!(
        (code(stats("some/path")), unstage()),
        (Code::NotFound, Code::FailedPrecondition)
    );

    for _ in 0..2 {
        assert_eq!(
            (code(unpublish(NODE1, FLEX, &volume)), unstage()),
            (Code::Ok, Code::Ok)
        );
    }
    assert_eq!(
        (
            driver.calls_of("unmount").len(),
            NODE1.path(&volume.target_path).exists()
        ),
        (1, false)
    );
    pod.delete();
}

#[test]
fn a_path_outside_the_kubelets_volumes_or_through_a_symlink_is_refused() {
    let case = Case::new("paths");
    let (driver, pod) = (
        case.install("share", "", BIND),
        case.run("host", NODE1, &[]),
    );
    let volume = request(&pod, "data", json!({"flexor.dev/driver": driver.name}));
    let victim = format!("/srv/node/{}", case.name);
    let parent = |name| pod.target(name).replace("/mount", "");
    NODE1.run(&format!(
        "mkdir -p {victim}/mount {0}; ln -s {victim} {0}/mount; ln -s {victim} {1}",
        parent("leaf"),
        parent("parent")
    ));
    for target_path in [
        victim.clone(),
        pod.target("../../../../../../../srv/node"),
        pod.target("leaf"),
        pod.target("parent"),
        "relative".into(),
    ] {
        let request = NodePublishVolumeRequest {
            target_path,
            ..volume.clone()
        };
        assert_eq!(
            [publish, unpublish].map(|call| code(call(NODE1, FLEX, &request))),
            [Code::InvalidArgument; 2],
            "{}",
            request.target_path
        );
    }
    let borrowed = NodePublishVolumeRequest {
        target_path: volume.target_path.replace(&pod.uid, "another-pod"),
        ..volume
    };
    assert_eq!(code(publish(NODE1, FLEX, &borrowed)), Code::InvalidArgument);
    assert_eq!(
        (NODE1.list(&victim), driver.calls_of("mount").len()),
        (vec!["mount".to_owned()], 0)
    );
    NODE1.run(&format!(
        "rm -r {victim} {} {}",
        parent("leaf"),
        parent("parent")
    ));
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
