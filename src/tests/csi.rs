//! Checks the Identity and Node services against what the CSI specification, version 1.12, says that
//! a plugin must do. `docs/reference/testing.md` lists where Flexor departs from it.

use std::fs;

use serde_json::json;
use tonic::{Code, Request, Response, Status};

use super::{
    cluster::Cluster,
    kubelet::mounts,
    pod::{Pod, private_cluster},
};
use crate::{
    csi::{
        self,
        messages::{
            identity_server::Identity as _,
            node_server::Node as _,
            node_service_capability::{Type, rpc::Type as Capability},
            volume_capability::{AccessMode, AccessType, MountVolume, access_mode::Mode},
            *,
        },
    },
    host::mount::{self, mountinfo},
    volumes::request::Plugin,
};

/// One of the first node's two CSI drivers.
struct Server<'a>(&'a Cluster, csi::Node);

/// Defines a method for each call that takes the fields of its request from a publish request.
macro_rules! calls {
    ($($name:ident: $method:ident(|$volume:ident| $request:expr);)*) => {$(
        fn $name(&self, volume: &NodePublishVolumeRequest) -> Code {
            let $volume = volume.clone();
            code(self.wait(self.1.$method(Request::new($request))))
        }
    )*};
}

impl<'a> Server<'a> {
    fn new(cluster: &'a Cluster, plugin: Plugin) -> Self {
        let node = &cluster.nodes[0];
        let (volumes, name) = (node.volumes.clone(), node.name.clone());
        Self(
            cluster,
            csi::Node {
                plugin,
                volumes,
                name,
            },
        )
    }

    fn wait<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Status> {
        let runtime = self.0.nodes[0].process.runtime();
        runtime.block_on(call).map(Response::into_inner)
    }

    calls! {
        publish: node_publish_volume(|volume| volume);
        unpublish: node_unpublish_volume(|volume| NodeUnpublishVolumeRequest {
            volume_id: volume.volume_id,
            target_path: volume.target_path,
        });
        stage: node_stage_volume(|volume| NodeStageVolumeRequest {
            volume_id: volume.volume_id,
            staging_target_path: volume.staging_target_path,
            volume_capability: volume.volume_capability,
            volume_context: [("flexor.dev/driver".into(), "example/share".into())].into(),
            secrets: Default::default(),
        });
        unstage: node_unstage_volume(|volume| NodeUnstageVolumeRequest {
            volume_id: volume.volume_id,
            staging_target_path: volume.staging_target_path,
        });
        stats: node_get_volume_stats(|volume| NodeGetVolumeStatsRequest {
            volume_id: volume.volume_id,
            volume_path: volume.target_path,
        });
        expand: node_expand_volume(|volume| NodeExpandVolumeRequest {
            volume_id: volume.volume_id,
            volume_path: volume.target_path,
            capacity_range: None,
        });
    }
}

/// Every error must also have a message, and no details.
fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(
        |status| {
            assert!(!status.message().is_empty() && status.details().is_empty());
            status.code()
        },
        |_| Code::Ok,
    )
}

/// Returns a valid request for a PersistentVolume of the driver `example/share`.
fn request(cluster: &Cluster, pod: &Pod) -> NodePublishVolumeRequest {
    let staging = "kubelet/plugins/kubernetes.io/csi/flex.flexor.dev/data/globalmount";
    let context = json!({
        "flexor.dev/driver": "example/share",
        "csi.storage.k8s.io/pod.uid": pod.id.uid,
        "csi.storage.k8s.io/pod.name": pod.id.name,
        "csi.storage.k8s.io/pod.namespace": pod.id.namespace,
    });
    fs::create_dir_all(pod.target("data").parent().unwrap()).unwrap();
    NodePublishVolumeRequest {
        volume_id: "data".into(),
        staging_target_path: cluster.nodes[0].root.join(staging).display().to_string(),
        target_path: pod.target("data").display().to_string(),
        volume_capability: Some(VolumeCapability {
            access_type: Some(AccessType::Mount(MountVolume::default())),
            access_mode: Some(AccessMode {
                mode: Mode::SingleNodeWriter.into(),
            }),
        }),
        volume_context: serde_json::from_value(context).unwrap(),
        ..Default::default()
    }
}

fn with(
    volume: &NodePublishVolumeRequest,
    change: impl FnOnce(&mut NodePublishVolumeRequest),
) -> NodePublishVolumeRequest {
    let mut volume = volume.clone();
    change(&mut volume);
    volume
}

fn with_access(volume: &NodePublishVolumeRequest, access: AccessType) -> NodePublishVolumeRequest {
    with(volume, |volume| {
        volume.volume_capability.as_mut().unwrap().access_type = Some(access)
    })
}

#[test]
fn each_driver_identifies_itself_and_serves_exactly_the_calls_that_it_announces() {
    let cluster = private_cluster();
    for (plugin, name) in Plugin::ALL.into_iter().zip([
        "flex.flexor.dev",
        "mount.flexor.dev",
        "projected.flexor.dev",
    ]) {
        let (server, identity) = (Server::new(&cluster, plugin), csi::Identity(plugin));
        let info = server
            .wait(identity.get_plugin_info(Request::new(GetPluginInfoRequest {})))
            .unwrap();
        assert_eq!(
            (&*info.name, &*info.vendor_version),
            (name, env!("CARGO_PKG_VERSION"))
        );
        server
            .wait(identity.probe(Request::new(ProbeRequest {})))
            .unwrap();
        server
            .wait(identity.get_plugin_capabilities(Request::new(GetPluginCapabilitiesRequest {})))
            .unwrap();
        let node = server.wait(server.1.node_get_info(Request::new(NodeGetInfoRequest {})));
        assert_eq!(node.unwrap().node_id, "node1");

        let announced = server.wait(
            server
                .1
                .node_get_capabilities(Request::new(NodeGetCapabilitiesRequest {})),
        );
        let announced: Vec<Capability> = (announced.unwrap().capabilities.into_iter())
            .filter_map(|capability| capability.r#type.map(|Type::Rpc(rpc)| rpc.r#type()))
            .collect();
        let empty = NodePublishVolumeRequest::default();
        for (capability, answer) in [
            (Capability::StageUnstageVolume, server.stage(&empty)),
            (Capability::StageUnstageVolume, server.unstage(&empty)),
            (Capability::GetVolumeStats, server.stats(&empty)),
            (Capability::ExpandVolume, server.expand(&empty)),
        ] {
            let expected = match announced.contains(&capability) {
                true => Code::InvalidArgument,
                false => Code::Unimplemented,
            };
            assert_eq!(answer, expected, "{name} {capability:?}");
        }
        assert_eq!(
            [server.publish(&empty), server.unpublish(&empty)],
            [Code::InvalidArgument; 2]
        );
    }
}

#[test]
fn a_request_that_lacks_a_required_field_is_refused() {
    let cluster = private_cluster();
    let (driver, pod) = (
        cluster.install("share", ""),
        Pod::create(&cluster, json!([])),
    );
    let (server, valid) = (Server::new(&cluster, Plugin::Flex), request(&cluster, &pod));
    let refuse = |volume: NodePublishVolumeRequest,
                  calls: &[fn(&Server, &NodePublishVolumeRequest) -> Code]| {
        for (index, call) in calls.iter().enumerate() {
            assert_eq!(
                call(&server, &volume),
                Code::InvalidArgument,
                "call {index}"
            );
        }
    };
    let with_path: [fn(&Server, &NodePublishVolumeRequest) -> Code; 4] = [
        |server, volume| server.publish(volume),
        |server, volume| server.unpublish(volume),
        |server, volume| server.stats(volume),
        |server, volume| server.expand(volume),
    ];
    let with_staging: [fn(&Server, &NodePublishVolumeRequest) -> Code; 2] = [
        |server, volume| server.stage(volume),
        |server, volume| server.unstage(volume),
    ];
    refuse(
        with(&valid, |volume| volume.volume_id.clear()),
        &[&with_path[..], &with_staging].concat(),
    );
    refuse(
        with(&valid, |volume| volume.target_path.clear()),
        &with_path,
    );
    let unstaged = with(&valid, |volume| volume.staging_target_path.clear());
    refuse(unstaged.clone(), &with_staging);
    let whole = valid.volume_capability.clone().unwrap();
    for capability in [
        None,
        Some(VolumeCapability {
            access_type: None,
            ..whole.clone()
        }),
        Some(VolumeCapability {
            access_mode: None,
            ..whole.clone()
        }),
        Some(VolumeCapability {
            access_mode: Some(AccessMode::default()),
            ..whole
        }),
    ] {
        refuse(
            with(&valid, |volume| volume.volume_capability = capability),
            &[with_path[0], with_staging[0]],
        );
    }
    let negative = NodeExpandVolumeRequest {
        volume_id: valid.volume_id.clone(),
        volume_path: valid.target_path.clone(),
        capacity_range: Some(CapacityRange { required_bytes: -1 }),
    };
    assert_eq!(
        code(server.wait(server.1.node_expand_volume(Request::new(negative)))),
        Code::InvalidArgument
    );

    let persistent = with(&unstaged, |volume| {
        volume
            .volume_context
            .insert("csi.storage.k8s.io/ephemeral".into(), "false".into());
    });
    assert_eq!(server.publish(&persistent), Code::FailedPrecondition);
    assert_eq!(driver.calls(), "");
}

#[test]
fn every_call_can_be_repeated_and_a_conflicting_one_is_refused() {
    let cluster = private_cluster();
    let (driver, pod) = (
        cluster.install("share", ""),
        Pod::create(&cluster, json!([])),
    );
    let (server, volume) = (Server::new(&cluster, Plugin::Flex), request(&cluster, &pod));
    for _ in 0..2 {
        assert_eq!(server.stage(&volume), Code::Ok);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(server.publish(&volume), Code::Ok));
            }
        });
        assert_eq!(server.expand(&volume), Code::Ok);
    }
    assert_eq!(mounts(&pod.target("data")).len(), 1);

    let other_type = MountVolume {
        fs_type: "xfs".into(),
        ..Default::default()
    };
    let other_volume = with(&volume, |volume| volume.volume_id = "other".into());
    assert_eq!(
        [
            server.publish(&with(&volume, |volume| volume.readonly = true)),
            server.publish(&with_access(&volume, AccessType::Mount(other_type))),
            server.publish(&other_volume),
            server.stage(&with_access(&volume, AccessType::Block(Default::default()))),
        ],
        [Code::AlreadyExists; 4]
    );
    assert_eq!(server.unpublish(&other_volume), Code::Ok);
    assert_eq!(server.unstage(&volume), Code::FailedPrecondition);
    assert_eq!(mounts(&pod.target("data")).len(), 1);

    for _ in 0..2 {
        assert_eq!(
            [server.unpublish(&volume), server.unstage(&volume)],
            [Code::Ok; 2]
        );
    }
    assert_eq!(
        driver.calls().replace(" node1:expandfs", ""),
        "node1:mount node1:unmount"
    );
    assert!(!pod.target("data").exists());
}

#[test]
fn only_a_volume_that_is_mounted_at_the_path_is_measured_or_grown() {
    let cluster = private_cluster();
    let (_driver, pod) = (
        cluster.install("share", ""),
        Pod::create(&cluster, json!([])),
    );
    let (server, volume) = (Server::new(&cluster, Plugin::Flex), request(&cluster, &pod));
    let assert_not_found = |volume: &NodePublishVolumeRequest| {
        assert_eq!(
            [server.stats(volume), server.expand(volume)],
            [Code::NotFound; 2]
        );
    };
    assert_not_found(&volume);
    assert_eq!(
        server.publish(&with(&volume, |volume| volume.readonly = true)),
        Code::Ok
    );
    assert!(fs::write(pod.target("data").join("file"), "").is_err());
    for volume_path in [&volume.target_path, &volume.staging_target_path] {
        let request = NodeGetVolumeStatsRequest {
            volume_id: "data".into(),
            volume_path: volume_path.clone(),
        };
        let usage = server
            .wait(server.1.node_get_volume_stats(Request::new(request)))
            .unwrap()
            .usage;
        let units: Vec<_> = usage.iter().map(VolumeUsage::unit).collect();
        assert_eq!(
            units,
            [volume_usage::Unit::Bytes, volume_usage::Unit::Inodes]
        );
        assert!(
            usage[0].total > usage[0].used
                && usage.iter().all(|one| one.used >= 0 && one.available >= 0)
        );
    }
    assert_not_found(&with(&volume, |volume| volume.volume_id = "unknown".into()));
    assert_not_found(&with(&volume, |volume| {
        volume.target_path = "some/path".into()
    }));
    assert_not_found(&with(&volume, |volume| {
        volume.target_path = pod.target("other").display().to_string()
    }));

    // A reboot leaves the record and the folder. The node's own disk must not be measured instead.
    mount::unmount_top(&pod.target("data")).unwrap();
    assert_not_found(&volume);
    fs::remove_dir(pod.target("data")).unwrap();
    assert_not_found(&volume);
}

#[test]
fn an_unknown_driver_and_a_capability_that_the_driver_lacks_have_codes_of_their_own() {
    let cluster = private_cluster();
    let (_driver, pod) = (
        cluster.install("share", ""),
        Pod::create(&cluster, json!([])),
    );
    let (server, volume) = (Server::new(&cluster, Plugin::Flex), request(&cluster, &pod));
    let unknown = with(&volume, |volume| {
        volume
            .volume_context
            .insert("flexor.dev/driver".into(), "example/absent".into());
    });
    assert_eq!(server.publish(&unknown), Code::NotFound);

    let flags = MountVolume {
        mount_flags: vec!["noatime".into()],
        ..Default::default()
    };
    let mut block = with_access(&volume, AccessType::Block(Default::default()));
    let target = cluster.nodes[0]
        .volumes
        .layout()
        .target_of(&pod.id.uid, "data", true);
    block.target_path = target.path.display().to_string();
    for unsupported in [with_access(&volume, AccessType::Mount(flags)), block] {
        assert_eq!(server.publish(&unsupported), Code::FailedPrecondition);
    }
    assert_eq!(mountinfo::under(&cluster.nodes[0].root).unwrap(), []);
}

#[test]
fn a_path_outside_the_kubelets_volumes_or_through_a_symlink_is_refused() {
    let cluster = private_cluster();
    let (driver, pod) = (
        cluster.install("share", ""),
        Pod::create(&cluster, json!([])),
    );
    let (server, volume) = (Server::new(&cluster, Plugin::Flex), request(&cluster, &pod));
    let victim = cluster.nodes[0].root.join("victim");
    fs::create_dir_all(victim.join("mount")).unwrap();
    fs::create_dir(pod.target("leaf").parent().unwrap()).unwrap();
    for link in [&pod.target("leaf"), pod.target("parent").parent().unwrap()] {
        std::os::unix::fs::symlink(&victim, link).unwrap();
    }
    for path in [
        victim.clone(),
        pod.target("../../../../../victim"),
        pod.target("leaf"),
        pod.target("parent"),
        "relative".into(),
    ] {
        let volume = with(&volume, |volume| {
            volume.target_path = path.display().to_string()
        });
        assert_eq!(
            [server.publish(&volume), server.unpublish(&volume)],
            [Code::InvalidArgument; 2],
            "{path:?}"
        );
    }
    let borrowed = with(&volume, |volume| {
        volume.target_path = volume.target_path.replace(&pod.id.uid, "another-pod")
    });
    assert_eq!(server.publish(&borrowed), Code::InvalidArgument);
    assert_eq!(
        (fs::read_dir(&victim).unwrap().count(), &*driver.calls()),
        (1, "")
    );
}
